"""Tiny language models with seeded weights, in the forms that exporters write."""

import json

import numpy as np
import onnx

from tests.harness import onnxruntime_outputs, parse, with_weights

VOCABULARY, CONTEXT = 40, 48
HEAD = "mixed = Add(embedded, attended)  logits = MatMul(mixed, head)"
BUFFERS = f"""builder (int64[batch, length] input_ids, int64[batch, total] attention_mask,
        float[batch, 1, past, dim] past_key_0, float[batch, 1, past, dim] past_value_0)
        => (float[batch, length, {VOCABULARY}] logits, float[batch, 1, total, dim] present_key_0, float[batch, 1, total, dim] present_value_0) {{
    embedded = Gather(words, input_ids)
    packed = MatMul(embedded, projection)
    sums = ReduceSum <keepdims = 0> (attention_mask, second)
    lasts = Sub(sums, one)
    seqlens = Cast <to = 6> (lasts)
    shape = Shape(attention_mask)
    width = Gather(shape, one)
    total = Cast <to = 6> (width)
    attended, present_key_0, present_value_0 = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (packed, "", "", past_key_0, past_value_0, seqlens, total, cos, sin)
    {HEAD}
}}"""
GROWING = f"""exported (int64[batch, length] input_ids, int64[batch, total] attention_mask, int64[batch, length] position_ids,
        float[batch, 2, past, 16] past_key_0, float[batch, 2, past, 16] past_value_0 ENCODED)
        => (float[batch, length, {VOCABULARY}] logits, float[batch, 2, total, 16] present_key_0, float[batch, 2, total, 16] present_value_0) {{
    looked_up = Gather(words, input_ids)
    places = Gather(positions, position_ids)
    embedded = Sum(looked_up, places SOURCE)
    packed = MatMul(embedded, projection)
    key, value = Split <axis = -1, num_outputs = 2> (packed)
    mask = Cast <to = 6> (attention_mask)
    attended, present_key_0, present_value_0 = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1>
        (embedded, key, value, "", mask, "", past_key_0, past_value_0)
    {HEAD}
}}"""
SWITCH = 8  # tokens, beyond which two of these give every token another position
VARIANTS = {
    "buffers": BUFFERS,
    "switching buffers": BUFFERS.replace("total, cos, sin)", "total, cosines, sines)").replace(
        "    attended,",
        f"""    limit = Constant <value = int64 {{{SWITCH}}}> ()
    is_long = Greater(width, limit)
    cosines, sines = If(is_long) <
        then_branch = long () => (c, s) {{ c = Identity(cos)  s = Identity(sin) }},
        else_branch = short () => (c, s) {{ c = Identity(cos)  s = Neg(sin) }}>
    attended,""",
    ),
    "switching growing": GROWING.replace(
        "places = Gather(positions, position_ids)",
        f"""last = ReduceMax <keepdims = 0> (position_ids)
    count = Add(last, one)
    limit = Constant <value_int = {SWITCH}> ()
    is_short = LessOrEqual(count, limit)
    backwards = Neg(position_ids)
    rows = Where(is_short, position_ids, backwards)
    places = Gather(positions, rows)""",
    ),
    # It rounds to steps that depend on the call's other tokens, as dynamic quantisation does.
    "rounding": BUFFERS.replace(
        "packed = MatMul(embedded, projection)",
        """step = ReduceMax(embedded)
    scaled = Div(embedded, step)
    rounded = Round(scaled)
    packed = MatMul(rounded, projection)""",
    ),
}
ENCODER = """encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, 1, 32] last_hidden_state) {
    embedded = Gather(words, input_ids)
    mask = Cast <to = 1> (attention_mask)
    weights = Unsqueeze(mask, second)
    last_hidden_state = MatMul(weights, embedded)
}"""


def model(text):
    rng, angles = np.random.default_rng(0), np.outer(np.arange(CONTEXT), 0.5 ** np.arange(8)).astype(np.float32)
    shapes = {"words": (VOCABULARY, 32), "positions": (CONTEXT, 32), "projection": (32, 64), "head": (32, VOCABULARY)}
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles), "one": np.int64(1), "second": np.int64([1])}
    return with_weights(
        parse(text), **{name: x for name, x in weights.items() if f" {name}" in text or f"({name}" in text}
    )


def decoder(kind):
    has_encoder = kind == "encoder"
    text = VARIANTS.get(kind, GROWING).replace("ENCODED", ", float[batch, 1, 32] encoder_hidden_states" * has_encoder)
    return model(text.replace("SOURCE", ", encoder_hidden_states" * has_encoder))


def export(kind, folder, **settings):
    if kind == "encoder":
        onnx.save(model(ENCODER), folder / "encoder_model.onnx")
    onnx.save(decoder(kind), folder / ("decoder_model_merged.onnx" if kind == "encoder" else "model.onnx"))
    settings = {"head_dim": 16, "max_position_embeddings": CONTEXT, "decoder_start_token_id": 0} | settings
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def greedy(kind, prompt, count):
    """By ONNX Runtime, which is given the whole sequence for each token."""
    graph, extra, tokens = decoder(kind), {}, list(prompt)
    if kind == "encoder":
        source = {"input_ids": np.int64([prompt]), "attention_mask": np.ones((1, len(prompt)), np.int64)}
        extra, tokens = {"encoder_hidden_states": onnxruntime_outputs(model(ENCODER), source)[0]}, [0]
    for _ in range(count):
        ids, past = np.int64([tokens]), np.zeros((1, 1 if "buffers" in kind else 2, 0, 16), np.float32)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "past_key_0": past, "past_value_0": past}
        feed |= {} if "buffers" in kind else {"position_ids": np.arange(len(tokens))[None]}
        tokens.append(int(onnxruntime_outputs(graph, feed | extra)[0][0, -1].argmax()))
    return tokens[-count:]
