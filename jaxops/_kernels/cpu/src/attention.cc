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

// Keys or values. Where the heads lie side by side, the rows of one are so far apart that they share few sets of the
// caches. So it copies them as they are first needed, and keeps them for the head's other queries if there is room.
class Rows {
 public:
  static bool fit(const Heads& source, int64_t count) { return count * source.size <= 1 << 20; }

  Rows(const Heads& source, int64_t count, bool may_copy)
      : source_(source),
        room_(!may_copy || source.place_step <= source.size ? 0
              : fit(source, count)                          ? count
                                                            : kKeys),
        copy_(room_ * source.size) {}

  int64_t step() const { return room_ ? source_.size : source_.place_step; }

  const float* fetch(int64_t sample, int64_t head, int64_t first, int64_t count) {
    const float* const from = source_.at(sample, head, 0);
    const int64_t size = source_.size, apart = source_.place_step, end = first + count;
    if (!room_) return from + first * apart;
    if (from != head_ || first < start_ || first > end_ || end - start_ > room_) head_ = from, start_ = end_ = first;
    float* to = copy_ + (end_ - start_) * size;
    for (int64_t row = end_; row < end; ++row, to += size) {
      for (int64_t at = 0; at < 4 * size; at += kLine) prefetch(from, 4 * (row + 8) * apart + at);
      copy_bytes(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from + row * apart), 4 * size);
    }
    end_ = std::max(end_, end);
    return copy_ + (first - start_) * size;
  }

 private:
  const Heads& source_;
  const int64_t room_;
  const Scratch<float> copy_;
  const float* head_ = nullptr;
  int64_t start_ = 0, end_ = 0;  // the rows that it holds
};

class Worker {
 public:
  explicit Worker(const Attention& problem)
      : p_(problem),
        queries_(round_up(p_.query.size, kLanes) * kPanelWidth),
        scores_((kKeys + kLanes) * kPanelWidth),
        totals_(round_up(p_.value.size, kLanes) * kPanelWidth),
        table_(std::max(kKeys, p_.value.size)),
        keys_(p_.key, p_.keys, p_.queries * p_.group > 2 * kPanelWidth && Rows::fit(p_.key, p_.keys)),
        values_(p_.value, p_.keys, p_.queries * p_.group > kLanes) {}

  // The lanes from `first` on, of those that one key head serves: each query's heads in turn.
  void run(int64_t sample, int64_t key_head, int64_t first, int64_t count) {
    sample_ = sample, key_head_ = key_head, vectors_ = int(divide_up(count, kLanes)), width_ = vectors_ * kLanes;
    for (int64_t lane = 0; lane < width_; ++lane) {
      const int64_t number = first + std::min(lane, count - 1);
      places_[lane] = p_.group == 1 ? number : number / p_.group;
      heads_[lane] = (key_head - places_[lane]) * p_.group + number;
      top_[lane] = p_.sinks ? p_.sinks[heads_[lane]] : -kInfinity, total_[lane] = top_[lane] != -kInfinity;
    }
    for (int64_t lane = 0; lane < count; ++lane) {  // these results, and the next block's queries
      for (int64_t at = 0; at < 4 * p_.value.size; at += kLine)
        prefetch(p_.result.at(sample, heads_[lane], places_[lane]), at);
      for (int64_t at = 0; at < 4 * p_.query.size; at += kLine)
        prefetch(p_.query.at(sample, heads_[lane], places_[lane]), count / p_.group * 4 * p_.query.place_step + at);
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
  template <bool SkipsZeros = false, class Use>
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
        if constexpr (SkipsZeros) {
          Ints bits{};
          UNROLL
          for (int r = 0; r < kLanes; ++r) bits |= Ints(square[r]);
          if (!any_lane(bits & 0x7fffffff)) continue;
        }
        transpose(square);
        UNROLL
        for (int r = 0; r < kLanes; ++r) {
          if (at + r < count) use(at + r, lane, square[r]);
        }
      }
    }
  }

  void score(int64_t first, int64_t keys) {
    const float* const start = keys_.fetch(sample_, key_head_, first, keys);
    const char** const table = table_;
    for (int64_t key = 0, step = keys_.step(); key < keys; ++key)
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
    if (p_.mask.data && p_.blanks) replace_masked(first, keys, 0);
    if (p_.bias.data && p_.bias.place_step == 0 && (p_.group == 1 || p_.bias.head_step == 0)) {
      const float* const row = p_.bias.at(sample_, heads_[0], 0) + first;  // of a padding mask, which is mostly zeros
      for (int64_t key = 0; key < keys; ++key) {
        for (int64_t at = key * width; row[key] != 0 && at < (key + 1) * width; at += kLanes)
          store(scores + at, load(scores + at) + row[key]);
      }
    } else if (p_.bias.data) {
      each_transposed<true>(p_.bias, first, keys, [=](int64_t key, int64_t lane, Floats bias) {
        store(scores + key * width + lane, load(scores + key * width + lane) + bias);
      });
    }
    if (p_.mask.data && !p_.blanks) replace_masked(first, keys, -kInfinity);
  }

  void replace_masked(int64_t first, int64_t keys, float number) {
    float* const scores = scores_;
    const int64_t width = width_;
    each_transposed(p_.mask, first, keys, [=](int64_t key, int64_t lane, Floats seen) {
      store(scores + key * width + lane, seen != 0.f ? load(scores + key * width + lane) : splat(number));
    });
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
    const float* const values = values_.fetch(sample_, key_head_, first, keys);
    for (int64_t at = 0; at < p_.value.size; ++at) table_[at] = reinterpret_cast<const char*>(values + at);
    Product product{.rows = table_,
                    .depth = keys,
                    .weights = reinterpret_cast<const char*>(&scores_[0]),
                    .weight_step = 4 * width_,
                    .sums = totals_,
                    .sums_stride = width_,
                    .accumulate = true,
                    .row_step = 4 * std::max<int64_t>(values_.step(), 1)};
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
  const Scratch<float> queries_, scores_, totals_;
  const Scratch<const char*> table_;
  Rows keys_, values_;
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
