// Depthwise convolution with the channels first, for a layer that would otherwise have to move them last and back.
#include "kernels.h"
#include "pool.h"
#include "window.h"

// The input is [planes, height, width, 1], and the weights are [channels, taps]. A row's places lie along the lanes.
void convolve_planes(const Call& call) {
  constexpr int kVectors = 8;
  const Array input = call.operand("input").shaped({Array::kAny, Array::kAny, Array::kAny, 1});
  const Array result = call.result().shaped({Array::kAny, Array::kAny, Array::kAny, 1});
  const Window w(call, call.integers("window"), input, result);
  const Array given = call.operand("weights").shaped({Array::kAny, w.taps()});
  require(w.x.stride == 1 && given[0] > 0, "the window must move by one place, and have weights");
  const float *const data = input.floats(), *const weights = given.floats();
  const float* const bias = call.optional("bias").shaped({given[0]}).floats();
  float* const results = result.floats();
  const Axis y = w.y, x = w.x;

  // A strip of the input is copied between zeros, so that the loop needs no tests.
  const int64_t stride = round_up(x.out_size, kVectors * kLanes) + (x.kernel - 1) * x.dilation;
  const int64_t height = std::max<int64_t>(4096 / (stride * y.stride), 1), strips = divide_up(y.out_size, height);
  const int64_t span = (y.kernel - 1) * y.dilation + 1, skipped = std::clamp<int64_t>(-x.before, 0, x.size);
  const int64_t start = std::clamp<int64_t>(x.before, 0, stride), copied = std::min(x.size - skipped, stride - start);
  share_range(
      call, w.batch * strips, double(height * stride * (w.taps() + 4)) / kLanes, [&](int64_t first, int64_t last) {
        const int64_t held = (height - 1) * y.stride + span;
        const Scratch<float> strip(held * stride);
        std::fill_n(&strip[0], held * stride, 0.f);
        for (int64_t task = first; task < last; ++task) {
          const int64_t plane = task / strips, top = task % strips * height, rows = std::min(height, y.out_size - top);
          for (int64_t row = 0; row < (rows - 1) * y.stride + span; ++row) {
            const int64_t source = top * y.stride - y.before + row;
            float* const to = strip + row * stride + start;
            y.holds(source) ? std::copy_n(data + w.input_offset(plane, source, skipped), copied, to)
                            : std::fill_n(to, copied, 0.f);
          }
          const float *const own = weights + plane % given[0] * w.taps(), shift = bias ? bias[plane % given[0]] : -0.f;
          for (int64_t row = 0; row < rows; ++row) {
            float* const to = results + w.result_offset(plane, top + row, 0);
            for (int64_t column = 0; column < x.out_size; column += kVectors * kLanes) {
              Floats sums[kVectors] = {};
              for (int64_t i = 0; i < y.kernel; ++i) {
                const float* from = strip + (row * y.stride + i * y.dilation) * stride + column;
                for (int64_t j = 0; j < x.kernel; ++j, from += x.dilation) {
                  const Floats weight = splat(own[i * x.kernel + j]);
                  UNROLL
                  for (int v = 0; v < kVectors; ++v) sums[v] = multiply_add(load(from + v * kLanes), weight, sums[v]);
                }
              }
              UNROLL
              for (int v = 0; v < kVectors; ++v) {
                if (const int64_t at = column + v * kLanes; at < x.out_size)
                  write(to + at, sums[v] + shift, lanes_of(x.out_size - at));
              }
            }
          }
        }
      });
}
