// Products of a few rows, which only wait for memory. The weights go straight from there to the multipliers.
#include "weights.h"

namespace {

template <Type Stored>
INLINE Floats as_floats(const char* from) {
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  return Stored == kF32 ? load(from) : Stored == kF16 ? widen_float16(halves) : Floats(Bits(widen(halves)) << 16);
}

template <Type Stored, int Rows, int Vectors = kPanelVectors>
void multiply_stored(const char* weights, int vectors, const char* const* rows, int64_t depth, float* to) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply_stored<Stored, Rows, Vectors - 1>(weights, vectors, rows, depth, to);
  }
  // Neighbours in the depth have sums of their own, so that no multiplication waits for the one before.
  constexpr int kChains = std::max(8 / (Rows * Vectors), 1), kBytes = kLanes * (Stored == kF32 ? 4 : 2);
  constexpr int kDistance = 2048;  // bytes that it fetches ahead; the next panel follows this one
  Floats sums[kChains][Rows][Vectors] = {};
  const auto add = [&](int chain, int64_t at) __attribute__((always_inline)) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats weight = as_floats<Stored>(weights + (at * Vectors + v) * kBytes);
      UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[chain][r][v] = multiply_add(splat(load<float>(rows[r] + 4 * at)), weight, sums[chain][r][v]);
    }
  };
  int64_t at = 0;
  for (; at + kChains <= depth; at += kChains) {
    UNROLL
    for (int line = 0; line < kChains * Vectors * kBytes; line += kLine)
      prefetch(weights, at * Vectors * kBytes + line + kDistance);
    UNROLL
    for (int chain = 0; chain < kChains; ++chain) add(chain, at + chain);
  }
  for (; at < depth; ++at) add(0, at);
  UNROLL
  for (int each = 0; each < Rows * Vectors; ++each) {
    Floats total = sums[0][each / Vectors][each % Vectors];
    UNROLL
    for (int chain = 1; chain < kChains; ++chain) total += sums[chain][each / Vectors][each % Vectors];
    store(to + each * kLanes, total);
  }
}

template <Type Stored>
auto for_rows(int64_t count) {
  return count == 1   ? multiply_stored<Stored, 1>
         : count == 2 ? multiply_stored<Stored, 2>
         : count == 3 ? multiply_stored<Stored, 3>
                      : multiply_stored<Stored, 4>;
}

}  // namespace

void Weights::multiply_thin(const Block& block, const char* const* rows, int64_t count, float* sums) const {
  const auto function = array_.type == kBF16  ? for_rows<kBF16>(count)
                        : array_.type == kF16 ? for_rows<kF16>(count)
                                              : for_rows<kF32>(count);
  function(address(block), int(width / kLanes), rows, block.channels, sums);
}
