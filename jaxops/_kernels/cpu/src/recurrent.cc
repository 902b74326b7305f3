// The steps of an LSTM, or of a GRU that applies its reset gate last. The input arrives already projected.
#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "weights.h"

void recurrent(const Call& call) {
  constexpr int64_t kAny = Array::kAny, kRows = 24;
  const Array projected = call.operand("projected").shaped({kAny, kAny, kAny});
  const int64_t steps = projected[0], batch = projected[1];
  const Array initial = call.operand("hidden").shaped({batch, kAny}), initial_cell = call.optional("cell");
  const int64_t size = initial[1], gates = initial_cell ? 4 : 3, state = batch * size;
  require(projected.shaped({steps, batch, gates * size}).size() > 0, "the input cannot be empty");
  const Weights weights(call, gates, 1, size, size);
  require(!weights.is_staged(), "the weights must be packed floats");
  const float *inputs = projected.floats(), *bias = call.optional("bias").shaped({gates * size}).floats();
  const int32_t* lengths = call.optional("lengths").shaped({batch}).ints();
  float* const outputs = call.result(0).shaped({steps, batch, size}).floats();
  float* const last = call.result(1).shaped({batch, size}).floats();
  float* const cells = initial_cell ? call.result(2).shaped({batch, size}).floats() : nullptr;
  if (cells) std::copy_n(initial_cell.shaped({batch, size}).floats(), state, cells);

  // Every thread reads all of the state, so a step writes to a second copy.
  const Scratch<float> spare(state);
  float *before = last, *after = spare;
  std::copy_n(initial.floats(), state, before);
  const int64_t width = weights.width, longest = lengths ? *std::max_element(lengths, lengths + batch) : steps;
  const int threads =
      threads_for(call, double(std::max<int64_t>(batch, 4) * gates * size) * double(size + 32) / (2 * kLanes));
  for (int64_t turn = 0, reverse = call.integer("reverse"); turn < steps; ++turn) {
    const int64_t step = reverse ? steps - 1 - turn : turn;
    if (step >= longest) {
      std::fill_n(outputs + step * state, state, 0.f);
      continue;
    }
    share_tasks(weights.panels * divide_up(batch, kRows), threads, [&](Tasks& tasks) {
      const Scratch<float> sums(gates * kRows * width);
      for (int64_t task; tasks.take(task);) {
        const int64_t panel = task % weights.panels, first = task / weights.panels * kRows;
        const int64_t column = panel * width, columns = std::min(width, size - column);
        const char* table[kRows];
        int64_t live[kRows], rows = 0;
        for (int64_t row = first; row < std::min(first + kRows, batch); ++row) {
          if (!lengths || step < lengths[row]) {
            table[rows] = reinterpret_cast<const char*>(before + row * size), live[rows++] = row;
          } else {
            std::copy_n(before + row * size + column, columns, after + row * size + column);
            std::fill_n(outputs + step * state + row * size + column, columns, 0.f);
          }
        }
        for (int64_t gate = 0; gate < gates; ++gate) {
          if (rows && batch <= Weights::kThinRows) {
            weights.multiply_thin({gate, panel, 0, 1, 0, size}, table, rows, sums + gate * kRows * width);
            continue;
          }
          Product product{.rows = table,
                          .depth = size,
                          .weights = weights.fetch({gate, panel, 0, 1, 0, size}, nullptr),
                          .weight_step = 4 * width,
                          .sums = sums + gate * kRows * width,
                          .sums_stride = width};
          multiply(Arithmetic::kFloats, product, rows, int(divide_up(columns, kLanes)));
        }
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t at = 0; at < columns; at += kLanes) {
            const int count = lanes_of(columns - at);
            const int64_t place = live[row] * size + column + at;
            const auto given = [&](int64_t gate) {
              return read(inputs + ((step * batch + live[row]) * gates + gate) * size + column + at, count);
            };
            const auto recalled = [&](int64_t gate) {
              const Floats sum = load(sums + (gate * kRows + row) * width + at);
              return bias ? sum + read(bias + gate * size + column + at, count) : sum;
            };
            const auto opened = [&](int64_t gate) { return sigmoid(given(gate) + recalled(gate)); };
            Floats hidden;
            if (cells) {
              const Floats cell =
                  opened(2) * read(cells + place, count) + opened(0) * hyperbolic_tangent(given(3) + recalled(3));
              write(cells + place, cell, count);
              hidden = opened(1) * hyperbolic_tangent(cell);
            } else {
              const Floats update = opened(0);
              hidden = (1.f - update) * hyperbolic_tangent(given(2) + opened(1) * recalled(2)) +
                       update * read(before + place, count);
            }
            write(after + place, hidden, count);
            write(outputs + step * state + place, hidden, count);
          }
        }
      }
    });
    std::swap(before, after);
  }
  if (before != last) std::copy_n(before, state, last);
}
