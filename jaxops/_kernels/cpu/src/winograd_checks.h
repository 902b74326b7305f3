// When Winograd's method gives way to the plain sums.
//
// Its transforms mix a whole tile, so each result gets the rounding error of the largest one, also from inputs that lie
// outside its window. That is ordinary rounding only while the results are of one size, and none has to be exact.
#pragma once

#include "weights.h"

// Whether a panel of floats has a filter that was not learned: one of a single sign, of few magnitudes, of round
// numbers or mostly of zeros. A graph may count on its exact zeros, signs and counts.
bool has_hand_made_filter(const Weights& weights, int64_t panel, int64_t taps, int64_t channels, int64_t outputs);

// The largest magnitude at each place of a tile, over the columns of a panel.
template <int Places>
class Peaks {
 public:
  INLINE void add(int place, Floats result) { peaks_[place] = higher(peaks_[place], bits(result)); }

  // A term of the results, which may hold an input that none of them does.
  INLINE void add_term(Floats term) { terms_ = higher(terms_, bits(term)); }

  // Whether all are finite, and none of `places`, which has a bit for each, is far below the largest.
  INLINE bool are_even(int32_t places) const {
    Ints tops = terms_, reached{};
    UNROLL
    for (int place = 0; place < Places; ++place) tops = higher(tops, peaks_[place]);
    const int32_t top = across_lanes(tops, higher), least = top - (kWidestGap << 23);
    UNROLL
    for (int place = 0; place < Places; ++place) reached |= (peaks_[place] > least) & (1 << place);
    return top < 0x7f800000 && !(places & ~across_lanes(reached, [](Ints a, Ints b) { return a | b; }));
  }

 private:
  static constexpr int kWidestGap = 7;  // in powers of two

  // These order as the magnitudes do, with NaN above all.
  static INLINE Ints bits(Floats x) { return Ints(magnitude(x)); }
  static INLINE Ints higher(Ints a, Ints b) { return a > b ? a : b; }

  Ints peaks_[Places] = {}, terms_ = {};
};

// Whether a panel shows the size of each place. A few columns at the end can all be near zero by chance.
INLINE bool shows_sizes(int64_t panel, int64_t columns) { return panel == 0 || columns >= 8; }
