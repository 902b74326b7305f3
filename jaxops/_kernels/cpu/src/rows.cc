// Kernels that treat each row of [batch, height, width, columns] on its own.
#include <bit>

#include "epilogue.h"
#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "window.h"

namespace {

constexpr int64_t kRows = 8;

// Calls `work(offsets, count, scratch)` for a few true rows at a time. The scratch has room for that many rows.
template <class Work>
void share_rows(const Call& call, const Array& input, double cycles, const Work& work) {
  const Window w(call, Window::kPoint, input, input);
  share_range(call, w.places(), cycles, [&](int64_t first, int64_t last) {
    const Scratch<float> scratch(std::min(kRows, last - first) * round_up(w.channels, kLanes));
    int64_t offsets[kRows], held = 0;
    for_each_run(w.y.size, w.x.size, first, last, [&](int64_t sample, int64_t row, int64_t column, int64_t count) {
      for (int64_t at = column; at < column + count; ++at) {
        offsets[held++] = w.input_offset(sample, row, at);
        if (held == kRows) work(offsets, std::exchange(held, 0), scratch);
      }
    });
    if (held) work(offsets, held, scratch);
  });
}

// Combines `term(at, count)` over a row's vectors, in four chains so that none waits for the one before.
template <class Term, class Combine>
INLINE float reduce_row(int64_t columns, float identity, Term term, Combine combine) {
  Floats parts[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  int64_t at = 0;
  for (; at + 4 * kLanes <= columns; at += 4 * kLanes) {
    UNROLL
    for (int part = 0; part < 4; ++part) parts[part] = combine(parts[part], term(at + part * kLanes, kLanes));
  }
  for (; at < columns; at += kLanes) {
    const int count = lanes_of(columns - at);
    parts[0] = combine(parts[0], first_lanes(term(at, count), count, identity));
  }
  return across_lanes(combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])), combine);
}

constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };
constexpr auto kLarger = [](Floats a, Floats b) { return larger(b, a); };

template <class Value>
INLINE void write_row(float* to, int64_t columns, Value value) {
  int64_t at = 0;
  for (; at + kLanes <= columns; at += kLanes) store(to + at, value(at, kLanes));
  if (at < columns) write(to + at, value(at, int(columns - at)), int(columns - at));
}

// Takes a row of whole vectors through a shortcut, from the column `at` on.
template <int Vectors, class T>
INLINE void finish_row(const Shortcut& shortcut, const T* data, int64_t offset, int64_t at, int64_t columns) {
  for (; at + Vectors * kLanes <= columns; at += Vectors * kLanes) {
    Floats values[1][Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) values[0][v] = read(data + offset + at + v * kLanes);
    shortcut.finish(values, &offset, at);
  }
  if constexpr (Vectors > 1) finish_row<Vectors / 2>(shortcut, data, offset, at, columns);
}

// The same for `count` rows that follow each other, and any epilogue.
template <class T>
void finish_run(const Epilogue& epilogue, const T* data, int64_t offset, int64_t count, int64_t columns,
                float* scratch) {
  const int64_t stride = round_up(columns, kLanes);
  if (columns == stride && epilogue.shortcut()) {
    for (; count; --count, offset += columns) finish_row<8>(*epilogue.shortcut(), data, offset, 0, columns);
    return;
  }
  const bool is_in_place = sizeof(T) == 4 && columns == stride;
  for (int64_t rows, offsets[kRows]; count; count -= rows) {
    rows = std::min(count, kRows);
    for (int64_t row = 0; row < rows; ++row, offset += columns) {
      offsets[row] = offset;
      if (is_in_place) continue;
      write_row(scratch + row * stride, columns, [=](int64_t at, int real) { return read(data + offset + at, real); });
    }
    const float* const values = is_in_place ? reinterpret_cast<const float*>(data + offsets[0]) : scratch;
    epilogue.finish({values, stride, rows, offsets, 0, columns});
  }
}

const Array& like(const Array& result, const Array& input) {
  input.shaped({Array::kAny, Array::kAny, Array::kAny, Array::kAny});
  return result.shaped({input[0], input[1], input[2], input[3]});
}

}  // namespace

// Layer or RMS normalisation. It takes two passes, since E[x²] - E[x]² cancels where the mean is large.
void normalize(const Call& call) {
  const Array input = call.operand("input"), result = like(call.result(), input);
  const int64_t columns = input[3], stride = round_up(columns, kLanes);
  const float *data = input.floats(), epsilon = call.number("epsilon");
  const float* scale = call.optional("scale").shaped({columns}).floats();
  const float* bias = call.optional("bias").shaped({columns}).floats();
  const bool centred = call.integer("centred"), is_final = call.integers("steps").empty() && result.type == kF32;
  const Epilogue epilogue(call, result, columns);
  share_rows(
      call, input, double(columns) * (0.3 + epilogue.cycles()),
      [&](const int64_t* offsets, int64_t rows, float* scratch) {
        float means[kRows] = {}, factors[kRows];
        for (int64_t row = 0; row < rows && centred; ++row) {
          const float* x = data + offsets[row];
          means[row] =
              reduce_row(columns, 0, [=](int64_t at, int count) { return read(x + at, count); }, kAdd) / float(columns);
        }
        for (int64_t row = 0; row < rows; ++row) {
          const auto square = [x = data + offsets[row], mean = means[row]](int64_t at, int count) {
            const Floats difference = read(x + at, count) - mean;
            return difference * difference;
          };
          factors[row] = 1 / __builtin_sqrtf(reduce_row(columns, 0, square, kAdd) / float(columns) + epsilon);
        }
        for (int64_t row = 0; row < rows; ++row) {
          const float *x = data + offsets[row], mean = means[row], factor = factors[row];
          write_row(is_final ? result.as<float>() + offsets[row] : scratch + row * stride, columns,
                    [=](int64_t at, int count) {
                      Floats y = (read(x + at, count) - mean) * factor;
                      if (scale) y *= read(scale + at, count);
                      return bias ? y + read(bias + at, count) : y;
                    });
        }
        if (!is_final) epilogue.finish({scratch, stride, rows, offsets, 0, columns});
      });
}

// A row with NaN, +inf or only -inf gives NaN. With "terms", it gives only the two numbers that a log-softmax
// subtracts.
void softmax(const Call& call) {
  const Array input = call.operand("input");
  const float* data = input.floats();
  const bool gives_terms = call.integer("terms");
  const int64_t columns = input.shaped({Array::kAny, Array::kAny, Array::kAny, Array::kAny})[3];
  float* result = call.result().shaped({input[0], input[1], input[2], gives_terms ? 2 : columns}).floats();
  const bool logarithm = gives_terms || call.integer("log");
  share_rows(call, input, double(columns), [&](const int64_t* offsets, int64_t rows, float* scratch) {
    for (int64_t row = 0; row < rows; ++row) {
      const float* x = data + offsets[row];
      const float top =
          reduce_row(columns, -kInfinity, [=](int64_t at, int count) { return read(x + at, count); }, kLarger);
      if (logarithm) {
        // The maximum's own 1 stays out of the sum, where it would absorb the digits of a near-certain class.
        Floats peaks{};
        const auto other = [&](int64_t at, int count) {
          prefetch(x + at, 4 * columns);
          const Floats shifted = first_lanes(read(x + at, count) - top, count, -kInfinity);
          peaks = shifted == 0.f ? peaks + 1.f : peaks;
          return shifted == 0.f ? Floats{} : exp_negative(shifted);
        };
        const float others = reduce_row(columns, 0, other, kAdd),
                    rest = __builtin_log1pf(others + (lane_sum(peaks) - 1));
        if (gives_terms) {
          result[offsets[row] / columns * 2] = top, result[offsets[row] / columns * 2 + 1] = rest;
          continue;
        }
        write_row(result + offsets[row], columns,
                  [=](int64_t at, int count) { return read(x + at, count) - top - rest; });
        continue;
      }
      const auto weight = [=](int64_t at, int count) {
        prefetch(x + at, 4 * columns);
        const Floats value = exp_negative(first_lanes(read(x + at, count) - top, count, 0));
        store(scratch + at, value);
        return value;
      };
      const float factor = 1 / reduce_row(columns, 0, weight, kAdd);
      write_row(result + offsets[row], columns, [=](int64_t at, int) { return load(scratch + at) * factor; });
    }
  });
}

// The epilogue alone, on floats or on codes.
void elementwise(const Call& call) {
  const Array input = call.operand("input").typed({kF32, kU8, kS8}), result = like(call.result(), input);
  const int64_t columns = input[3], stride = round_up(columns, kLanes);
  const Window w(call, Window::kPoint, input, result);
  const Epilogue steps(call, result, columns, input[0]);
  share_range(call, w.places(), double(columns) * (0.2 + steps.cycles()), [&](int64_t first, int64_t last) {
    const Scratch<float> scratch(kRows * stride);
    Epilogue epilogue = steps;
    for_each_run(w.y.size, w.x.size, first, last, [&](int64_t sample, int64_t row, int64_t column, int64_t count) {
      epilogue.move_to(sample);
      with_numbers(input, [&](const auto* data) {
        finish_run(epilogue, data, w.input_offset(sample, row, column), count, columns, scratch);
      });
    });
  });
}

// The least and the greatest of zero and all the true elements. Both are NaN if an element is.
void value_range(const Call& call) {
  const Array input = call.operand("input");
  float* const result = call.result().shaped({2}).floats();
  const float* data = input.floats();
  // The bits of magnitudes order as integers do. NaN is passed over.
  std::atomic<int32_t> extremes[2] = {0, 0};
  share_rows(call, input, 0.15 * double(input.shape.empty() ? 0 : input.shape.back()),
             [&](const int64_t* offsets, int64_t rows, float*) {
               Floats low{}, high{}, low_b{}, high_b{};
               for (int64_t row = 0, columns = input[3]; row < rows; ++row) {
                 for (int64_t at = 0; at < columns; at += 2 * kLanes) {
                   const Floats a = read(data + offsets[row] + at, lanes_of(columns - at));
                   const Floats b = at + kLanes < columns
                                        ? read(data + offsets[row] + at + kLanes, lanes_of(columns - at - kLanes))
                                        : a;
                   low = smaller(a, low), high = larger(a, high), low_b = smaller(b, low_b), high_b = larger(b, high_b);
                 }
               }
               for (int which : {0, 1}) {
                 const Ints sizes = Ints(which ? larger(high, high_b) : smaller(low, low_b)) & 0x7fffffff;
                 const int32_t found = across_lanes(sizes, [](Ints a, Ints b) { return a > b ? a : b; });
                 for (int32_t known = extremes[which].load();
                      found > known && !extremes[which].compare_exchange_weak(known, found);) {
                 }
               }
             });
  result[0] = -std::bit_cast<float>(extremes[0].load()), result[1] = std::bit_cast<float>(extremes[1].load());
}
