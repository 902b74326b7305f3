"""The same tasks in PyTorch."""

import torch
from torch.nn import functional

from benchmarks.any_shape.data import CENTRES, FEATURES, HEADS, LAYERS, RATE, WIDTH


def language_loss(w, ids):
    batch, length = ids[:, 1:].shape
    x = functional.embedding(ids[:, :-1], w["words"]) + w["places"][:length]
    for at in range(LAYERS):
        parts = (functional.layer_norm(x, [WIDTH]) @ w[f"in{at}"]).reshape(batch, length, 3, HEADS, -1)
        heads = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + heads.transpose(1, 2).reshape(x.shape) @ w[f"out{at}"]
        x = x + functional.gelu(functional.layer_norm(x, [WIDTH]) @ w[f"up{at}"], approximate="tanh") @ w[f"down{at}"]
    return functional.cross_entropy((x @ w["head"]).flatten(0, 1), ids[:, 1:].flatten().long())


def force_loss(w, positions, senders, receivers, forces):
    positions = positions.requires_grad_()
    lengths = (positions.index_select(0, senders) - positions.index_select(0, receivers)).norm(dim=-1, keepdim=True)
    basis, state = torch.exp(-10 * (lengths - torch.from_numpy(CENTRES)) ** 2), torch.ones(len(positions), FEATURES)
    for at in range(3):
        messages = basis @ w[f"filter{at}"] * state.index_select(0, senders)
        state = state + torch.tanh(torch.zeros_like(state).index_add(0, receivers, messages) @ w[f"mix{at}"] / 16)
    (slopes,) = torch.autograd.grad((state @ w["head"]).sum(), positions, create_graph=True)
    return ((slopes + forces) ** 2).mean()


def stepper(task, _, weights):
    loss = {"sentences": language_loss, "molecules": force_loss}[task]
    weights = {name: torch.tensor(each, requires_grad=True) for name, each in weights.items()}
    optimiser = torch.optim.SGD(weights.values(), RATE)

    def step(*example):
        optimiser.zero_grad()
        (value := loss(weights, *map(torch.from_numpy, example))).backward()
        optimiser.step()
        return value.item()

    return step
