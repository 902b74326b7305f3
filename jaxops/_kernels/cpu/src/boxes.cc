// A detector's work on boxes. The operators' JAX definitions say why each formula is as it is.
#include <cmath>

#include "kernels.h"
#include "pool.h"
#include "simd.h"

namespace {

constexpr int64_t kAny = Array::kAny;

// The boxes that one class has kept: two low corners, two high corners and the area, each in a row of its own.
class Kept {
 public:
  explicit Kept(int64_t most) : stride_(round_up(most, kLanes)), rows_(5 * stride_) {}

  int64_t count = 0;

  // Keeps the box unless it overlaps one that is kept already.
  bool offer(const float* given, bool center, float threshold) {
    const float a = given[0], b = given[1], c = given[2], d = given[3];
    float box[5] = {std::min(a, c), std::min(b, d), std::max(a, c), std::max(b, d)};
    if (center) box[0] = a - c / 2, box[1] = b - d / 2, box[2] = a + c / 2, box[3] = b + d / 2;
    const auto has_nan = [](const float* x) { return std::isunordered(x[0], x[1]) || std::isunordered(x[2], x[3]); };
    if (has_nan(given) || has_nan(box)) std::fill_n(box, 4, 0.f);  // an empty box overlaps nothing
    box[4] = (box[2] - box[0]) * (box[3] - box[1]);
    for (int64_t at = 0; at < count; at += kLanes) {
      const auto kept = [&](int row) { return load(rows_ + row * stride_ + at); };
      const Floats height = smaller(kept(2), splat(box[2])) - larger(kept(0), splat(box[0]));
      const Floats width = smaller(kept(3), splat(box[3])) - larger(kept(1), splat(box[1])), shared = height * width;
      const Floats ratio = smaller(splat(1.f), shared / (kept(4) + box[4] - shared));
      if (any_lane((height > 0.f) & (width > 0.f) & (ratio > threshold))) return false;
    }
    for (int row = 0; row < 5; ++row) {
      if (count % kLanes == 0) store(rows_ + row * stride_ + count, Floats{});
      rows_[row * stride_ + count] = box[row];
    }
    return ++count;
  }

 private:
  const int64_t stride_;
  const Scratch<float> rows_;
};

// Where the bins of one box take their samples along one axis.
class Samples {
 public:
  struct Sample {
    int64_t offsets[2];  // of its two neighbours; negative for a sample that lies off the map
    float weights[2];
  };
  struct Options {
    int64_t ratio;
    bool aligned, averages;
  };

  Samples(float low, float high, int64_t size, int64_t step, int64_t bins, const Options& options)
      : length_((options.aligned || !(high - low < 1) ? high - low : 1) / float(bins)),
        samples_(options.ratio ? float(options.ratio) : std::ceil(length_)),
        visited_(options.ratio ? samples_ : std::min(std::ceil(float(size + 1) * samples_ / length_) + 4, samples_)),
        count_(visited_ >= 1 ? int64_t(std::min(visited_, float(options.ratio + 2 * size + 8))) : 1),
        all_(bins * count_) {
    const float divisor = std::max(samples_, 1.f), end = float(size), share = options.averages ? divisor : 1;
    for (int64_t bin = 0; bin < bins; ++bin) {
      const float start = low + float(bin) * length_, before = std::floor((-1 - start) * samples_ / length_) - 2;
      const float skipped = samples_ > visited_ ? std::min(std::max(before, 0.f), samples_ - visited_) : 0;
      for (int64_t at = 0; at < count_; ++at) {
        const float position = start + (float(at) + skipped + 0.5f) * length_ / divisor;
        const float within = std::min(std::max(position, 0.f), end - 1), fraction = within - std::floor(within);
        const int64_t first = within > 0 ? std::min(int64_t(within), size - 1) : 0;
        Sample& sample = all_[bin * count_ + at];
        sample = {{first * step, std::min(first + 1, size - 1) * step}, {(1 - fraction) / share, fraction / share}};
        if (position < -1 || position > end || samples_ < 1 || !size) sample.offsets[0] = sample.offsets[1] = -1;
      }
    }
  }

  std::span<const Sample> of(int64_t bin) const { return {all_ + bin * count_, size_t(count_)}; }

 private:
  const float length_, samples_, visited_;
  const int64_t count_;
  const Scratch<Sample> all_;
};

// `count` channels of one bin, in up to `Vectors` vectors of which only a single one may be short.
template <bool Averages, int Vectors>
INLINE void pool_bin(const float* map, std::span<const Samples::Sample> down, std::span<const Samples::Sample> across,
                     int count, float* to) {
  static constexpr float kZeros[Vectors * kLanes] = {};
  Floats totals[Vectors];
  for (Floats& total : totals) total = splat(Averages ? 0.f : -kInfinity);
  for (const auto& row : down) {
    for (const auto& column : across) {
      UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        const int64_t y = row.offsets[corner / 2], x = column.offsets[corner % 2];
        const float* const from = (y | x) < 0 ? kZeros : map + y + x;
        const Floats weight = splat(row.weights[corner / 2] * column.weights[corner % 2]);
        UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Floats value = read(from + v * kLanes, count);
          totals[v] = Averages ? multiply_add(value, weight, totals[v]) : maximum(totals[v], value * weight);
        }
      }
    }
  }
  UNROLL
  for (int v = 0; v < Vectors; ++v) write(to + v * kLanes, totals[v], count);
}

template <bool Averages>
void pool_bin(const float* map, std::span<const Samples::Sample> down, std::span<const Samples::Sample> across,
              int64_t channels, float* to) {
  int64_t at = 0;
  for (; at + 8 * kLanes <= channels; at += 8 * kLanes) pool_bin<Averages, 8>(map + at, down, across, kLanes, to + at);
  for (; at < channels; at += kLanes) pool_bin<Averages, 1>(map + at, down, across, lanes_of(channels - at), to + at);
}

}  // namespace

// Non-maximum suppression: the flat positions in the scores of the boxes kept, then zeros; and their number.
void suppress_boxes(const Call& call) {
  const Array scores = call.operand("scores").shaped({kAny, kAny, kAny}), result = call.result(0).shaped({kAny});
  const int64_t classes = scores[1], size = scores[2], rows = scores[0] * classes;
  require(scores.size() > 0 && scores.size() < (int64_t(1) << 31), "the number of scores is out of range");
  const float *const boxes = call.operand("boxes").shaped({scores[0], size, 4}).floats(), *const all = scores.floats();
  const float* const least = call.optional("score_threshold").shaped({}).floats();
  const float threshold = *call.operand("iou_threshold").shaped({}).floats();
  const int64_t room = std::clamp<int64_t>(*call.operand("limit").shaped({}).ints(), 0, result[0] / rows);
  const bool center = call.integer("center");
  int32_t* const positions = result.ints();
  const Scratch<int64_t> counts(rows);
  share_range(call, rows, 20. * double(size), [&](int64_t first, int64_t last) {
    const Scratch<int64_t> scratch(size + 1);
    int64_t* const heap = scratch;  // a key above the complement of an index, so that the better one is greater
    Kept kept(std::min(room, size));
    for (int64_t row = first; row < last; ++row) {
      int64_t left = 0;
      for (int64_t at = 0; at < size; at += kLanes) {
        const int real = lanes_of(size - at);
        const Floats values = read(all + row * size + at, real);
        const Ints passes = least ? values > *least : values == values, keys = order_keys(values, true);
        if (!any_lane(passes)) continue;
        for (int lane = 0; lane < real; ++lane)
          heap[left] = int64_t(keys[lane]) << 32 | ~uint32_t(at + lane), left += passes[lane] != 0;
      }
      std::make_heap(heap, heap + left);
      for (kept.count = 0; left && kept.count < room; std::pop_heap(heap, heap + left--)) {
        const int64_t index = ~uint32_t(heap[0]);
        if (kept.offer(boxes + 4 * (row / classes * size + index), center, threshold))
          positions[row * room + kept.count - 1] = int32_t(row * size + index);
      }
      counts[row] = kept.count;
    }
  });
  int64_t total = 0;
  for (int64_t row = 0; row < rows; total += counts[row++])
    std::memmove(positions + total, positions + row * room, 4 * size_t(counts[row]));
  std::fill(positions + total, positions + result[0], 0);
  *call.result(1).shaped({}).ints() = int32_t(total);
}

// RoiAlign, from [batch, height, width, channels] to [boxes, *bins, channels]. The fourth true size counts the boxes.
void align_boxes(const Call& call) {
  const Array input = call.operand("input").shaped({kAny, kAny, kAny, kAny});
  const int64_t channels = input[3];
  const Array result = call.result().shaped({kAny, kAny, kAny, channels});
  const int64_t batch = call.true_size(0, input[0]), height = call.true_size(1, input[1]),
                width = call.true_size(2, input[2]), count = call.true_size(3, result[0]);
  const float *const boxes = call.operand("boxes").shaped({result[0], 4}).floats(), *const maps = input.floats();
  const int32_t* const images = call.operand("images").shaped({result[0]}).ints();
  const Samples::Options options{call.integer("ratio"), bool(call.integer("aligned")), bool(call.integer("averages"))};
  require(options.ratio >= 0 && options.ratio < 1 << 16, "the sampling ratio is out of range");
  const float scale = call.number("scale"), shift = options.aligned ? 0.5f : 0;
  const int64_t each = result[1] * result[2] * channels;
  float* const pooled = result.floats();
  share_range(call, count, 20. * double(each) / kLanes, [&](int64_t first, int64_t last) {
    for (int64_t box = first; box < last; ++box) {
      float* to = pooled + box * each;
      if (images[box] < 0 || images[box] >= batch) {
        std::fill_n(to, each, std::numeric_limits<float>::quiet_NaN());
        continue;
      }
      const auto edge = [&](int at) { return boxes[4 * box + at] * scale - shift; };
      const Samples down(edge(1), edge(3), height, input[2] * channels, result[1], options);
      const Samples across(edge(0), edge(2), width, channels, result[2], options);
      const float* const map = maps + images[box] * input[1] * input[2] * channels;
      for (int64_t y = 0; y < result[1]; ++y) {
        for (int64_t x = 0; x < result[2]; ++x, to += channels) {
          options.averages ? pool_bin<true>(map, down.of(y), across.of(x), channels, to)
                           : pool_bin<false>(map, down.of(y), across.of(x), channels, to);
        }
      }
    }
  });
}
