// Any little-endian processor, through the compiler's own vectors.
#pragma once

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

#include "../vectors.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

template <class T>
INLINE Ints widen(const T* from) {
  return Ints{from[0], from[1], from[2], from[3]};
}

INLINE Ints widen_to_pairs(const void* from) {
  using Codes = uint8_t __attribute__((vector_size(2 * kLanes)));
  using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
  return Ints(__builtin_convertvector(load<Codes>(from), Pairs));
}

INLINE Floats widen_float16(const uint16_t* from) {
  const Ints bits = widen(from), magnitude = bits & 0x7fff;
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? splat(224 << 23) : splat(112 << 23));
  return Floats(Bits(magnitude < 0x400 ? subnormal : normal) | Bits(bits & 0x8000) << 16);
}

INLINE void narrow(void* to, Ints value) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<uint8_t*>(to)[lane] = uint8_t(value[lane]);
}

INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
  const auto low = [](Ints pair) { return Ints(Bits(pair) << 16) >> 16; };
  return Ints(Bits(sums) + Bits(low(a) * low(b)) + Bits((a >> 16) * (b >> 16)));
}
