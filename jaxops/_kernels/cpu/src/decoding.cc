// Attention for a few queries, as in a step of decoding, whose time goes into reading the keys and values once.
//
// Features lie along the lanes. The keys come in spans of a fixed length, each a task with a softmax of its own, so
// that a few heads keep every thread busy. The spans are then merged in order.
#include "attention.h"
#include "functions.h"
#include "pool.h"

namespace {

constexpr int64_t kSpan = 64;  // keys in a task: with their values, they stay in a first-level cache

// The sums of the lanes of each of `parts`, as one vector.
template <int Span = kLanes / 2>
INLINE Floats lane_sums(Floats (&parts)[kLanes]) {
  UNROLL
  for (int at = 0; at < Span; ++at) {
    const Floats a = parts[at], b = parts[at + Span];
    parts[at] = shuffle<exchanged<Span, false>>(a, b, kEachLane) + shuffle<exchanged<Span, true>>(a, b, kEachLane);
  }
  if constexpr (Span > 1) return lane_sums<Span / 2>(parts);
  return parts[0];
}

// What one span gives one query: its largest score, the sum of its weights, and then its weighted values.
struct Partial {
  float* data;

  float& top() const { return data[0]; }
  float& total() const { return data[1]; }
  float* values() const { return data + kLanes; }
};

// One span of one key head. A row is one query of one of the heads that this serves.
struct Span {
  const Attention& p;
  int64_t sample, key_head, first, count;

  int64_t head(int64_t row) const { return key_head * p.group + row % p.group; }
  int64_t place(int64_t row) const { return row / p.group; }

  // The scores of the keys from `at` on, with -inf for those that are hidden or beyond the span.
  INLINE Floats score(int64_t row, int64_t at) const {
    const float *query = p.query.at(sample, head(row), place(row)), *keys = p.key.at(sample, key_head, first + at);
    const int real = lanes_of(count - at);
    const int64_t size = p.key.size, step = p.key.place_step;
    Floats parts[kLanes] = {};
    for (int64_t feature = 0; feature < size; feature += kLanes) {
      const int width = lanes_of(size - feature);
      const Floats part = read(query + feature, width) * p.scale;
      if (real == kLanes && width == kLanes) {
        UNROLL
        for (int key = 0; key < kLanes; ++key)
          parts[key] = multiply_add(load(keys + key * step + feature), part, parts[key]);
      } else {
        UNROLL
        for (int key = 0; key < kLanes; ++key)
          parts[key] = multiply_add(read(keys + std::min(key, real - 1) * step + feature, width), part, parts[key]);
      }
    }
    Floats scores = lane_sums(parts);
    if (p.softcap != 0) scores = p.softcap * hyperbolic_tangent(scores / p.softcap);
    const Floats bias = p.bias.data ? read(p.bias.at(sample, head(row), place(row)) + first + at, real) : Floats{};
    scores += bias;
    const Floats hidden = splat(-kInfinity);
    if (p.mask.data)
      scores = read(p.mask.at(sample, head(row), place(row)) + first + at, real) != 0.f ? scores
               : p.blanks                                                               ? bias
                                                                                        : hidden;
    const auto [start, end] = p.seen(sample, place(row), place(row));
    const auto lane_of = [&](int64_t key) { return int32_t(std::clamp<int64_t>(key - first - at, 0, real)); };
    return lane_numbers() >= lane_of(start) ? (lane_numbers() < lane_of(end) ? scores : hidden) : hidden;
  }

  template <int Vectors>
  INLINE void add_values(const float* weights, int64_t feature, int last_width, float* result, bool fetches) const {
    const float *values = p.value.at(sample, key_head, first) + feature, *keys = p.key.at(sample, key_head, first);
    Floats sums[Vectors] = {};
    for (int64_t key = 0; key < count; ++key, values += p.value.place_step) {
      UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (fetches) prefetch(keys, 4 * ((key + kSpan) * p.key.place_step + feature + v * kLanes));
        sums[v] = multiply_add(read(values + v * kLanes, last_width), splat(weights[key]), sums[v]);
      }
    }
    UNROLL
    for (int v = 0; v < Vectors; ++v) store(result + feature + v * kLanes, sums[v]);
  }

  // The first row fetches the values while it scores the keys, and the next span's keys while it adds the values.
  void attend(int64_t row, Partial partial) const {
    float weights[kSpan];
    Floats tops = splat(-kInfinity), totals{};
    for (int64_t at = 0; at < count; at += kLanes) {
      for (int key = 0; !row && key < kLanes; ++key) {
        for (int64_t byte = 0; byte < 4 * p.value.size; byte += kLine)
          prefetch(p.value.at(sample, key_head, first), 4 * (at + key) * p.value.place_step + byte);
      }
      const Floats scores = score(row, at);
      store(weights + at, scores), tops = larger(scores, tops);  // a NaN that is lost here, the sum finds again
    }
    const float top = across_lanes(tops, [](Floats a, Floats b) { return larger(a, b); });
    for (int64_t at = 0; at < count; at += kLanes) {
      const Floats weight = exp_negative(load(weights + at) - (top == -kInfinity ? 0 : top));
      store(weights + at, weight), totals += weight;
    }
    partial.top() = top, partial.total() = lane_sum(totals);
    int64_t feature = 0;
    for (; feature + 4 * kLanes <= p.value.size; feature += 4 * kLanes)
      add_values<4>(weights, feature, kLanes, partial.values(), !row);
    for (; feature < p.value.size; feature += kLanes)
      add_values<1>(weights, feature, lanes_of(p.value.size - feature), partial.values(), !row);
  }
};

// Merges `count` partial results that lie `step` floats apart.
void merge(const Attention& p, float* partials, int64_t count, int64_t step, float sink, float* result) {
  float top = sink;
  for (int64_t at = 0; at < count; ++at) top = std::max(top, Partial{partials + at * step}.top());
  const auto share = [&](float own) { return exp_negative(splat(own - (top == -kInfinity ? 0 : top)))[0]; };
  float total = share(sink);
  for (int64_t at = 0; at < count; ++at) {
    const Partial partial{partials + at * step};
    partial.top() = share(partial.top()), total += partial.top() * partial.total();
  }
  const float factor = total == 0 && !p.gives_nan() ? 1 : 1 / total;
  const bool cleared = p.dead_rows == DeadRows::kClear && total != total;
  for (int64_t feature = 0; feature < p.value.size; feature += kLanes) {
    Floats sum{};
    for (int64_t at = 0; at < count; ++at) {
      const Partial partial{partials + at * step};
      sum = multiply_add(load(partial.values() + feature), splat(partial.top()), sum);
    }
    write(result + feature, cleared ? Floats{} : sum * factor, lanes_of(p.value.size - feature));
  }
}

}  // namespace

void attend_few(const Call& call, const Attention& p) {
  const auto spans_of = [&](int64_t sample) {
    const auto [start, end] = p.seen(sample, 0, p.queries - 1);
    return divide_up(std::max<int64_t>(end - start, 0), kSpan);
  };
  const int64_t rows = p.queries * p.group, heads = p.batch * p.key.heads;
  int64_t spans = 0, keys = 0;
  for (int64_t sample = 0; sample < p.batch; ++sample) {
    const auto [start, end] = p.seen(sample, 0, p.queries - 1);
    spans = std::max(spans, spans_of(sample)), keys += std::max<int64_t>(end - start, 0);
  }
  const int64_t stride = kLanes + round_up(p.value.size, kLanes);
  const Scratch<float> partials(heads * spans * rows * stride);
  const double cycles = double(keys * p.key.heads) * double(p.key.size + p.value.size) * (1 + double(rows) / kLanes);
  share_tasks(heads * spans, threads_for(call, cycles), [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);) {
      const int64_t sample = task / spans / p.key.heads;
      const auto [start, end] = p.seen(sample, 0, p.queries - 1);
      const int64_t first = start + task % spans * kSpan;
      const Span span{p, sample, task / spans % p.key.heads, first, std::min(kSpan, end - first)};
      for (int64_t row = 0; row < rows && span.count > 0; ++row)
        span.attend(row, {partials + (task * rows + row) * stride});
    }
  });
  share_range(call, heads * rows, double((spans + 2) * (stride / 4 + 16)), [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; ++at) {
      const int64_t sample = at / rows / p.key.heads, row = at % rows;
      const int64_t head = at / rows % p.key.heads * p.group + row % p.group;
      merge(p, partials + (at / rows * spans * rows + row) * stride, spans_of(sample), rows * stride,
            p.sinks ? p.sinks[head] : -kInfinity, p.result.at(sample, head, row / p.group));
    }
  });
}
