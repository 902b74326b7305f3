// The geometry of a window that slides over [batch, height, width, channels]. A dense layer is a window of one.
#pragma once

#include "call.h"
#include "simd.h"

struct Axis {
  int64_t capacity, size;  // of the input; what lies beyond the true size counts as padding
  int64_t out_capacity, out_size;
  int64_t kernel, stride, dilation, before;

  bool holds(int64_t place) const { return uint64_t(place) < uint64_t(size); }
};

struct Window {
  static constexpr int64_t kPoint[] = {1, 1, 1, 1, 1, 1, 0, 0, 0, 0};  // the numbers of a window of one

  int64_t batch, channels, outputs;
  Axis y, x;

  // `numbers` are the kernel, strides, dilations, pads before and pads after, each for the height and then the width.
  // The operand "sizes" may go on to say by how much the pads before are shorter in this call.
  Window(const Call& call, std::span<const int64_t> numbers, const Array& input, const Array& result,
         bool transposed = false) {
    constexpr int64_t kAny = Array::kAny, kLimit = int64_t(1) << 30;
    result.shaped({input.shaped({kAny, kAny, kAny, kAny})[0], kAny, kAny, kAny});
    require(numbers.size() == 10, "the window is malformed");
    for (size_t at = 0; at < numbers.size(); ++at) {
      require(numbers[at] > (at < 6 ? 0 : -kLimit) && numbers[at] < kLimit, "the window is out of range");
    }
    require(input.size() > 0 && result.size() > 0, "the input and the result cannot be empty");
    batch = call.true_size(0, input[0]), channels = input[3], outputs = result[3];
    const auto axis = [&](int at) {
      const int64_t size = call.true_size(at + 1, input[at + 1]), kernel = numbers[at], stride = numbers[2 + at];
      const int64_t before = numbers[6 + at] - call.open_number(3 + at, std::max<int64_t>(numbers[6 + at], 0), 0);
      const int64_t span = (kernel - 1) * numbers[4 + at] + 1, pads = before + numbers[8 + at];
      const int64_t places = transposed ? (size - 1) * stride + span - pads : (size + pads - span + stride) / stride;
      return Axis{input[at + 1], size,   result[at + 1],  std::clamp<int64_t>(places, 0, result[at + 1]),
                  kernel,        stride, numbers[4 + at], before};
    };
    y = axis(0), x = axis(1);
  }

  int64_t taps() const { return y.kernel * x.kernel; }
  int64_t places() const { return batch * y.out_size * x.out_size; }

  // In elements.
  int64_t input_offset(int64_t sample, int64_t row, int64_t column) const {
    return ((sample * y.capacity + row) * x.capacity + column) * channels;
  }
  int64_t result_offset(int64_t sample, int64_t row, int64_t column) const {
    return ((sample * y.out_capacity + row) * x.out_capacity + column) * outputs;
  }
};

// Calls `visit(sample, row, column, count)` for the runs, each within one row, of the places from `first` to `last`.
template <class Visit>
INLINE void for_each_run(int64_t height, int64_t width, int64_t first, int64_t last, Visit visit) {
  int64_t column = first % width, row = first / width % height, sample = first / width / height;
  for (int64_t count; first < last; first += count, column = 0) {
    visit(sample, row, column, count = std::min(width - column, last - first));
    if (++row == height) row = 0, ++sample;
  }
}

// The zero point of 8-bit codes, from an int32 operand.
inline int32_t zero_point_of(const Call& call, std::string_view name) {
  const Array given = call.optional(name).shaped({});
  return given ? *given.ints() : 0;
}
