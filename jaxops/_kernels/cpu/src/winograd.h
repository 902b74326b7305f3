// The transforms of Winograd's convolutions, which multiply at a few points instead of at every tap of every result.
#pragma once

#include "simd.h"

using Pairs = int16_t __attribute__((vector_size(kVectorBytes)));

// Each transform takes a line of values, which lie `Step` apart, to another.
template <int Points>
struct Transform;

// Two results from three taps. It also serves integers, whose results come out doubled.
template <>
struct Transform<4> {
  template <int Step, class V>
  static INLINE void input(V* v) {
    const V a = v[0], b = v[Step], c = v[2 * Step], d = v[3 * Step];
    v[0] = c - a, v[Step] = c + b, v[2 * Step] = c - b, v[3 * Step] = d - b;
  }
  template <int Step>
  static INLINE void kernel(Floats* v) {
    const Floats even = 0.5f * (v[0] + v[2 * Step]), odd = 0.5f * v[Step];
    v[3 * Step] = v[2 * Step], v[0] = -v[0], v[Step] = even + odd, v[2 * Step] = even - odd;
  }
  template <int Step>
  static INLINE void kernel(Pairs* v) {
    const Pairs a = v[0], b = v[Step], c = v[2 * Step];
    v[0] = -a - a, v[Step] = a + c + b, v[2 * Step] = a + c - b, v[3 * Step] = c + c;
  }
  template <int Step, class V>
  static INLINE void output(V* v) {
    const V b = v[Step], c = v[2 * Step];
    v[0] += b + c, v[Step] = b - c + v[3 * Step];
  }
};

INLINE Floats add(Floats a, float factor, Floats b) { return multiply_add(splat(factor), b, a); }

// Four results from three taps.
template <>
struct Transform<6> {
  // It evaluates at 0, ±p, ±q and infinity. These points round several times less than the customary 1 and 2.
  static constexpr float p = 0.625f, q = 1.5f, pp = p * p, qq = q * q;
  static constexpr float at_p = 2 * pp * (pp - qq), at_q = 2 * qq * (qq - pp);

  template <int Step>
  static INLINE void input(Floats* v) {
    const Floats a = v[0], b = v[Step], c = v[2 * Step], d = v[3 * Step], e = v[4 * Step], f = v[5 * Step];
    const Floats even_p = add(e, -qq, c), odd_p = add(d, -qq, b), even_q = add(e, -pp, c), odd_q = add(d, -pp, b);
    v[0] = add(add(e, -pp - qq, c), pp * qq, a), v[5 * Step] = add(add(f, -pp - qq, d), pp * qq, b);
    v[Step] = add(even_p, p, odd_p), v[2 * Step] = add(even_p, -p, odd_p);
    v[3 * Step] = add(even_q, q, odd_q), v[4 * Step] = add(even_q, -q, odd_q);
  }
  template <int Step>
  static INLINE void kernel(Floats* v) {
    const Floats a = v[0], b = v[Step], c = v[2 * Step];
    const Floats even_p = add(a, pp, c) * (1 / at_p), even_q = add(a, qq, c) * (1 / at_q);
    v[0] = a * (1 / (pp * qq)), v[5 * Step] = c;
    v[Step] = add(even_p, p / at_p, b), v[2 * Step] = add(even_p, -p / at_p, b);
    v[3 * Step] = add(even_q, q / at_q, b), v[4 * Step] = add(even_q, -q / at_q, b);
  }
  template <int Step>
  static INLINE void output(Floats* v) {
    const Floats even_p = v[Step] + v[2 * Step], odd_p = v[Step] - v[2 * Step];
    const Floats even_q = v[3 * Step] + v[4 * Step], odd_q = v[3 * Step] - v[4 * Step];
    v[0] += even_p + even_q, v[Step] = add(odd_p * p, q, odd_q), v[2 * Step] = add(even_p * pp, qq, even_q);
    v[3 * Step] = add(add(v[5 * Step], pp * p, odd_p), qq * q, odd_q);
  }
};

// Four results from five taps. It evaluates at 0, ±1, ±2, ±1/2 and infinity, where only the last tap counts.
template <>
struct Transform<8> {
  template <int Step>
  static INLINE void input(Floats* v) {
    const Floats a = v[0], b = v[Step], c = v[2 * Step], d = v[3 * Step], e = v[4 * Step], f = v[5 * Step],
                 g = v[6 * Step], h = v[7 * Step];
    const Floats even_1 = add(c + g, -4.25f, e), odd_1 = add(b + f, -4.25f, d);
    const Floats even_2 = add(add(g, 0.25f, c), -1.25f, e), odd_2 = add(add(f, 0.25f, b), -1.25f, d);
    const Floats even_half = add(add(g, 4, c), -5, e), odd_half = add(add(f, 4, b), -5, d);
    v[0] = add(a - g, 5.25f, e - c), v[7 * Step] = add(h - b, 5.25f, d - f);
    v[Step] = even_1 + odd_1, v[2 * Step] = even_1 - odd_1;
    v[3 * Step] = add(even_2, 2, odd_2), v[4 * Step] = add(even_2, -2, odd_2);
    v[5 * Step] = add(even_half, 0.5f, odd_half), v[6 * Step] = add(even_half, -0.5f, odd_half);
  }
  template <int Step>
  static INLINE void kernel(Floats* v) {
    const Floats a = v[0], b = v[Step], c = v[2 * Step], d = v[3 * Step], e = v[4 * Step];
    const auto evaluate = [&](int to, float at, float factor) __attribute__((always_inline)) {
      const Floats even = add(a, at * at, add(c, at * at, e)) * factor, odd = add(b, at * at, d);
      v[to * Step] = add(even, at * factor, odd), v[(to + 1) * Step] = add(even, -at * factor, odd);
    };
    evaluate(1, 1, -2.f / 9), evaluate(3, 2, 1.f / 90), evaluate(5, 0.5f, 32.f / 45);
    v[7 * Step] = e;
  }
  template <int Step>
  static INLINE void output(Floats* v) {
    const Floats even_1 = v[Step] + v[2 * Step], odd_1 = v[Step] - v[2 * Step];
    const Floats even_2 = v[3 * Step] + v[4 * Step], odd_2 = v[3 * Step] - v[4 * Step];
    const Floats even_half = v[5 * Step] + v[6 * Step], odd_half = v[5 * Step] - v[6 * Step];
    v[0] += even_1 + even_2 + even_half, v[Step] = add(add(odd_1, 2, odd_2), 0.5f, odd_half);
    v[2 * Step] = add(add(even_1, 4, even_2), 0.25f, even_half);
    v[3 * Step] = add(add(odd_1 + v[7 * Step], 8, odd_2), 0.125f, odd_half);
  }
};

#define EACH(index, count) \
  UNROLL                   \
  for (int index = 0; index < (count); ++index)
