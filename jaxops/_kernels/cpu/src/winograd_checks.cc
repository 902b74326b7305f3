#include "winograd_checks.h"

#include "pool.h"

namespace {

// What the weights so far show about one filter in each lane.
class Evidence {
 public:
  INLINE void add(Floats weight) {
    const Floats size = magnitude(weight), sixteenths = 16 * smaller(size, splat(0x1p17f));
    const Ints counts = size > kNegligible;
    positive_ |= weight > kNegligible, negative_ |= weight < -kNegligible;
    fractional_ |= sixteenths + kRounder - kRounder != sixteenths;
    surplus_ += counts ? splat(1) : splat(-1);
    Ints is_new = counts;
    UNROLL
    for (int at = 0; at < kFewSizes; ++at) is_new &= size != sizes_[at];
    varied_ |= is_new & (sizes_[0] != 0.f);
    UNROLL
    for (int at = 0; at < kFewSizes; ++at)
      sizes_[at] = !is_new ? sizes_[at] : at + 1 < kFewSizes ? sizes_[at + 1] : size;
  }

  Ints is_learned() const { return positive_ & negative_ & fractional_ & varied_ & (surplus_ > 0); }
  Ints is_dead() const { return ~(positive_ | negative_); }

 private:
  static constexpr float kNegligible = 1e-30f;
  static constexpr int kFewSizes = 4;

  Ints positive_ = {}, negative_ = {}, fractional_ = {}, varied_ = {};
  Ints surplus_ = {};             // of other weights over zeros
  Floats sizes_[kFewSizes] = {};  // the last magnitudes that were new
};

}  // namespace

// Learned filters show themselves within their first channels, so the rest is seldom read.
bool has_hand_made_filter(const Weights& weights, int64_t panel, int64_t taps, int64_t channels, int64_t outputs) {
  const int64_t width = weights.width, columns = std::min(width, outputs - panel * width), step = divide_up(16, taps);
  const Scratch<float> staged(taps * step * width);
  for (int64_t at = 0; at < columns; at += kLanes) {
    const Ints is_real = lane_numbers() < lanes_of(columns - at);
    Evidence evidence;
    for (int64_t channel = 0; channel < channels && any_lane(is_real & ~evidence.is_learned()); channel += step) {
      const Weights::Block block{0, panel, 0, taps, channel, std::min(step, channels - channel)};
      const auto* from = reinterpret_cast<const float*>(weights.fetch(block, staged)) + at;
      for (int64_t tap = 0; tap < taps; ++tap, from += (weights.is_staged() ? block.channels : channels) * width) {
        for (int64_t row = 0; row < block.channels; ++row) evidence.add(load(from + row * width));
      }
    }
    if (any_lane(is_real & ~evidence.is_learned() & ~evidence.is_dead())) return true;
  }
  return false;
}
