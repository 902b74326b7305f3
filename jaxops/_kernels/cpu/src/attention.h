// The operands of attention, which attention.cc computes for many queries and decoding.cc for a few.
#pragma once

#include "call.h"
#include "simd.h"

// [batch, heads, places, size], or with the middle axes exchanged. An axis of one element is broadcast.
struct Heads {
  float* data = nullptr;
  int64_t heads = 0, places = 0, size = 0, sample_step = 0, head_step = 0, place_step = 0;

  Heads(const Array& array, int64_t batch, bool places_first = false) {
    if (!array) return;
    data = array.shaped({Array::kAny, Array::kAny, Array::kAny, Array::kAny}).floats();
    require(array.size() > 0 && (array[0] == batch || array[0] == 1), "the batches do not match");
    heads = array[1 + places_first], places = array[2 - places_first], size = array[3];
    sample_step = array[0] == 1 ? 0 : heads * places * size;
    head_step = heads == 1 ? 0 : places_first ? size : places * size;
    place_step = places == 1 ? 0 : places_first ? heads * size : size;
  }

  float* at(int64_t sample, int64_t head, int64_t place) const {
    return data + sample * sample_step + head * head_step + place * place_step;
  }
};

enum class DeadRows { kZero, kNan, kClear };  // as in ../../xla/attention/scores.py

struct Attention {
  explicit Attention(const Call& call)
      : held(call.result().shaped({Array::kAny, Array::kAny, Array::kAny, Array::kAny})[0]),
        query(call.operand("query"), held, true),
        key(call.operand("key"), held, call.integer("keys_first")),
        value(call.operand("value"), held, call.integer("keys_first")),
        result(with_heads(call.result()), held, true),
        bias(call.optional("bias"), held),
        mask(call.optional("mask"), held),
        offsets(call.optional("offsets").shaped({held}).ints()),
        lengths(call.optional("lengths").shaped({held}).ints()),
        sinks(call.optional("sinks").shaped({query.heads}).floats()),
        scale(call.number("scale")),
        softcap(call.number("softcap")),
        blanks(call.integer("blanks")),
        dead_rows(DeadRows(call.integer("dead_rows"))),
        left(call.integer("left")),
        right(call.integer("right")),
        batch(call.true_size(0, held)),
        queries(call.true_size(1, query.places)),
        keys(call.true_size(2, key.places)) {
    require(query.size == key.size && key.heads == value.heads && key.places == value.places &&
                query.heads % key.heads == 0,
            "the query, key and value do not match");
    call.result().shaped({held, 1, query.places, query.heads * value.size});
    for (const Heads* each : {&bias, &mask}) {
      require(!each->data || ((each->heads == 1 || each->heads == query.heads) &&
                              (each->places == 1 || each->places == query.places) && each->size == key.places),
              "a mask or bias does not match the scores");
    }
    require(std::max(left, right) < (1 << 30) && (offsets || (left < 0 && right < 0)), "the window is malformed");
    group = query.heads / key.heads;
  }

  // The keys that a sample's queries from `first` to `last` may see lie from `start` up to `end`.
  struct Seen {
    int64_t start, end;
  };
  Seen seen(int64_t sample, int64_t first, int64_t last) const {
    int64_t end = lengths ? std::min<int64_t>(lengths[sample], keys) : keys;
    if (right >= 0) end = std::min(end, offset(sample) + last + right + 1);
    return {left >= 0 ? std::max<int64_t>(offset(sample) + first - left, 0) : 0, end};
  }

  int64_t offset(int64_t sample) const { return offsets ? offsets[sample] : 0; }
  bool gives_nan() const { return dead_rows == DeadRows::kNan && keys > 0; }  // a sum over no keys is zero

  // The result is stored as the product after it takes it: [batch, 1, places, heads * size].
  Array with_heads(Array stored) {
    result_shape[0] = held, result_shape[1] = query.places, result_shape[2] = query.heads, result_shape[3] = value.size;
    stored.shape = result_shape;
    return stored;
  }

  int64_t held, result_shape[4];
  Heads query, key, value, result, bias, mask;
  const int32_t *offsets, *lengths;
  const float* sinks;  // for each head, the score of a key whose value is zero
  float scale, softcap;
  bool blanks;  // whether a masked score is the bias alone, and not minus infinity
  DeadRows dead_rows;
  int64_t left, right;  // how far a query sees each way, or -1 for no limit
  int64_t batch, queries, keys, group = 1;
};

void attend_few(const Call& call, const Attention& problem);
