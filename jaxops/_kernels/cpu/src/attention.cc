// Attention without a score matrix. The keys come in blocks, and a running maximum keeps the softmax exact.
//
// Queries lie along the lanes, so that keys and values are read where they lie, and the softmax never has to add
// across a vector. The heads that share a key head share its vectors too.
#include "attention.h"

#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "tile.h"

namespace {

constexpr int64_t kKeys =
    kPanelWidth > 16 ? 96 : 144;  // in a block, whose scores and values fit in a first-level cache

class Worker {
 public:
  explicit Worker(const Attention& problem)
      : p_(problem),
        queries_(round_up(p_.query.size, kLanes) * kPanelWidth),
        scores_((kKeys + kLanes) * kPanelWidth),
        totals_(round_up(p_.value.size, kLanes) * kPanelWidth),
        values_(kKeys * p_.value.size),
        table_(std::max(kKeys, p_.value.size)) {}

  // The lanes from `first` on, of those that one key head serves: each query's heads in turn.
  void run(int64_t sample, int64_t key_head, int64_t first, int64_t count) {
    sample_ = sample, key_head_ = key_head, vectors_ = int(divide_up(count, kLanes)), width_ = vectors_ * kLanes;
    for (int64_t lane = 0; lane < width_; ++lane) {
      const int64_t number = first + std::min(lane, count - 1);
      places_[lane] = p_.group == 1 ? number : number / p_.group;
      heads_[lane] = (key_head - places_[lane]) * p_.group + number;
      top_[lane] = p_.sinks ? p_.sinks[heads_[lane]] : -kInfinity, total_[lane] = top_[lane] != -kInfinity;
    }
    each_transposed(p_.query, 0, p_.query.size,
                    [&](int64_t row, int64_t lane, Floats v) { store(queries_ + row * width_ + lane, v * p_.scale); });
    const int64_t offset = p_.offset(sample), lowest = offset + places_[0], highest = offset + places_[width_ - 1];
    const auto [start, end] = p_.seen(sample, places_[0], places_[width_ - 1]);
    const int64_t step = end > start ? round_up(divide_up(end - start, divide_up(end - start, kKeys)), 24) : 1;
    std::fill_n(&totals_[0], round_up(p_.value.size, kLanes) * width_, 0.f);
    for (int64_t key = start; key < end; key += step) {
      const int64_t keys = std::min(step, end - key);
      score(key, keys);
      const bool sees_all =
          (p_.right < 0 || key + keys - 1 <= lowest + p_.right) && (p_.left < 0 || key >= highest - p_.left);
      if (!sees_all) hide_outside_window(offset - key, keys);
      exponentiate(keys);
      add_values(key, keys);
    }
    finish(count);
  }

 private:
  // Calls `use(row, lane, vector)` with `count` elements, from `start` on, of each lane's row of `source`.
  template <class Use>
  INLINE void each_transposed(const Heads& source, int64_t start, int64_t count, Use use) const {
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      const float* rows[kLanes];
      for (int r = 0; r < kLanes; ++r) rows[r] = source.at(sample_, heads_[lane + r], places_[lane + r]) + start;
      if (rows[0] == rows[kLanes - 1] &&
          std::all_of(rows, rows + kLanes, [&](const float* row) { return row == rows[0]; })) {
        for (int64_t at = 0; at < count; ++at) use(at, lane, splat(rows[0][at]));
        continue;
      }
      for (int64_t at = 0; at < count; at += kLanes) {
        Floats square[kLanes];
        UNROLL
        for (int r = 0; r < kLanes; ++r) square[r] = read(rows[r] + at, lanes_of(count - at));
        transpose(square);
        UNROLL
        for (int r = 0; r < kLanes; ++r) {
          if (at + r < count) use(at + r, lane, square[r]);
        }
      }
    }
  }

  void score(int64_t first, int64_t keys) {
    const float* const start = p_.key.at(sample_, key_head_, first);
    const char** const table = table_;
    for (int64_t key = 0, step = p_.key.place_step; key < keys; ++key)
      table[key] = reinterpret_cast<const char*>(start + key * step);
    float* const scores = scores_;
    const int64_t width = width_;
    Product product{.rows = table_,
                    .depth = p_.query.size,
                    .weights = reinterpret_cast<const char*>(&queries_[0]),
                    .weight_step = 4 * width,
                    .sums = scores,
                    .sums_stride = width};
    multiply(Arithmetic::kFloats, product, keys, vectors_);
    if (p_.softcap != 0) {
      for (int64_t at = 0; at < keys * width; at += kLanes)
        store(scores + at, p_.softcap * hyperbolic_tangent(load(scores + at) / p_.softcap));
    }
    if (p_.bias.data && p_.bias.place_step == 0 && (p_.group == 1 || p_.bias.head_step == 0)) {
      const float* const row = p_.bias.at(sample_, heads_[0], 0) + first;  // of a padding mask, which is mostly zeros
      for (int64_t key = 0; key < keys; ++key) {
        for (int64_t at = key * width; row[key] != 0 && at < (key + 1) * width; at += kLanes)
          store(scores + at, load(scores + at) + row[key]);
      }
    } else if (p_.bias.data) {
      each_transposed(p_.bias, first, keys, [=](int64_t key, int64_t lane, Floats bias) {
        store(scores + key * width + lane, load(scores + key * width + lane) + bias);
      });
    }
    if (p_.mask.data) {
      each_transposed(p_.mask, first, keys, [=](int64_t key, int64_t lane, Floats seen) {
        store(scores + key * width + lane, seen != 0.f ? load(scores + key * width + lane) : splat(-kInfinity));
      });
    }
  }

  void hide_outside_window(int64_t shift, int64_t keys) {
    constexpr int64_t kFar = 1 << 30;
    const int32_t left = int32_t(p_.left < 0 ? kFar : p_.left), right = int32_t(p_.right < 0 ? kFar : p_.right);
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      Ints behind{};  // how far the key lies behind each query
      for (int r = 0; r < kLanes; ++r) behind[r] = int32_t(std::clamp(places_[lane + r] + shift, kKeys - kFar, kFar));
      for (int64_t key = 0; key < keys; ++key, behind -= 1) {
        float* const score = scores_ + key * width_ + lane;
        store(score, behind <= left ? (behind >= -right ? load(score) : splat(-kInfinity)) : splat(-kInfinity));
      }
    }
  }

  // A maximum that loses a NaN does no harm: the sum finds it again.
  void exponentiate(int64_t keys) {
    const int64_t width = width_;
    for (int64_t lane = 0; lane < width; lane += kLanes) {
      float *const scores = scores_ + lane, *const totals = totals_ + lane;
      const Floats before = load(top_ + lane);
      constexpr int kChains = 4;  // so that no instruction waits for the one before
      Floats tops[kChains] = {before, before, before, before}, total{};
      int64_t key = 0;
      for (; key + kChains <= keys; key += kChains) {
        UNROLL
        for (int at = 0; at < kChains; ++at) tops[at] = larger(load(scores + (key + at) * width), tops[at]);
      }
      for (; key < keys; ++key) tops[0] = larger(load(scores + key * width), tops[0]);
      const Floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])),
                   base = top == -kInfinity ? Floats{} : top;
      for (key = 0; key + kChains <= keys; key += kChains) {
        Floats weights[kChains];
        UNROLL
        for (int at = 0; at < kChains; ++at) weights[at] = exp_negative(load(scores + (key + at) * width) - base);
        UNROLL
        for (int at = 0; at < kChains; ++at) store(scores + (key + at) * width, weights[at]);
        total += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      }
      for (; key < keys; ++key) {
        const Floats weight = exp_negative(load(scores + key * width) - base);
        store(scores + key * width, weight), total += weight;
      }
      const Floats shrink = exp_negative(before - base);
      store(top_ + lane, top), store(total_ + lane, multiply_add(load(total_ + lane), shrink, total));
      for (int64_t at = 0, end = p_.value.size * width; at < end; at += width)
        store(totals + at, load(totals + at) * shrink);
    }
  }

  void add_values(int64_t first, int64_t keys) {
    const float* values = p_.value.at(sample_, key_head_, first);
    int64_t step = p_.value.place_step;
    // Rows so far apart share few sets of the cache.
    if (const int64_t size = p_.value.size; step > size && vectors_ > 1) {
      char* const to = reinterpret_cast<char*>(&values_[0]);
      for (int64_t key = 0; key < keys; ++key)
        copy_bytes(to + 4 * key * size, reinterpret_cast<const char*>(values + key * step), 4 * size);
      values = values_, step = size;
    }
    for (int64_t at = 0; at < p_.value.size; ++at) table_[at] = reinterpret_cast<const char*>(values + at);
    Product product{.rows = table_,
                    .depth = keys,
                    .weights = reinterpret_cast<const char*>(&scores_[0]),
                    .weight_step = 4 * width_,
                    .sums = totals_,
                    .sums_stride = width_,
                    .accumulate = true,
                    .row_step = 4 * std::max<int64_t>(step, 1)};
    multiply(Arithmetic::kFloats, product, p_.value.size, vectors_);
  }

  void finish(int64_t count) {
    const bool gives_nan = p_.gives_nan();
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      const Floats total = load(total_ + lane), factor = total == 0.f && !gives_nan ? splat(1.f) : 1.f / total;
      const Ints cleared = p_.dead_rows == DeadRows::kClear ? total != total : Ints{};
      for (int64_t at = 0; at < p_.value.size; at += kLanes) {
        Floats square[kLanes];
        UNROLL
        for (int r = 0; r < kLanes; ++r)
          square[r] = Floats(Ints(load(totals_ + (at + r) * width_ + lane) * factor) & ~cleared);
        transpose(square);
        UNROLL
        for (int r = 0; r < kLanes; ++r) {
          if (lane + r < count)
            write(p_.result.at(sample_, heads_[lane + r], places_[lane + r]) + at, square[r],
                  lanes_of(p_.value.size - at));
        }
      }
    }
  }

  const Attention& p_;
  const Scratch<float> queries_, scores_, totals_, values_;
  const Scratch<const char*> table_;
  int64_t sample_ = 0, key_head_ = 0, width_ = 0, places_[kPanelWidth], heads_[kPanelWidth];
  int vectors_ = 0;
  float top_[kPanelWidth], total_[kPanelWidth];
};

}  // namespace

void attention(const Call& call) {
  const Attention p(call);
  const int64_t lanes = p.queries * p.group, vectors = divide_up(lanes, kLanes),
                blocks = divide_up(vectors, kPanelVectors);
  if (2 * lanes <= kLanes || p.queries == 1) return attend_few(call, p);
  const int64_t heads = p.batch * p.key.heads;
  const int threads =
      threads_for(call, double(heads * vectors) * double(p.keys + 8) * double(p.query.size + p.value.size + 24) / 2);
  share_tasks(heads * blocks, threads, [&](Tasks& tasks) {
    Worker worker(p);
    for (int64_t task; tasks.take(task);) {
      const int64_t block = task % blocks, first = vectors * block / blocks * kLanes;
      const int64_t last = std::min(vectors * (block + 1) / blocks * kLanes, lanes);
      worker.run(task / blocks / p.key.heads, task / blocks % p.key.heads, first, last - first);
    }
  });
}
