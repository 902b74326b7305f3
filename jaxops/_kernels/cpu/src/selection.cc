// Finding the elements that a mask selects, and those that rank first.
#include <bit>
#include <functional>

#include "kernels.h"
#include "pool.h"
#include "simd.h"

namespace {

constexpr int64_t kAny = Array::kAny;

// One bit for each of up to 64 booleans.
INLINE uint64_t as_bits(const uint8_t* mask, int64_t count) {
  uint64_t bits = 0;
  int64_t at = 0;
  for (; at + 8 <= count; at += 8) {
    constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
    const uint64_t bytes = load<uint64_t>(mask + at), is_set = (((bytes & kLow) + kLow) | bytes) & ~kLow;
    bits |= (is_set >> 7) * 0x0102040810204080 >> 56 << at;
  }
  for (; at < count; ++at) bits |= uint64_t(mask[at] != 0) << at;
  return bits;
}

}  // namespace

// The first positions at which the mask is true, then the attribute "fill"; and how many are true.
void true_positions(const Call& call) {
  constexpr int64_t kWords = 256;  // in a piece
  const Array mask = call.operand("mask").typed({kBool}).shaped({kAny}), result = call.result(0).shaped({kAny});
  require(mask[0] < (int64_t(1) << 31), "the mask is too long");
  const int64_t words = divide_up(mask[0], 64), pieces = divide_up(words, kWords), capacity = result[0];
  int32_t *const positions = result.ints(), fill = int32_t(call.integer("fill"));
  const Scratch<uint64_t> bits(words);
  const Scratch<int64_t> starts(pieces + 1);
  share_range(call, pieces, 20 * kWords, [&](int64_t first, int64_t last) {
    for (int64_t piece = first; piece < last; ++piece) {
      int64_t count = 0;
      for (int64_t word = piece * kWords; word < std::min(words, (piece + 1) * kWords); ++word) {
        count += std::popcount(bits[word] =
                                   as_bits(mask.as<uint8_t>() + 64 * word, std::min<int64_t>(mask[0] - 64 * word, 64)));
      }
      starts[piece + 1] = count;
    }
  });
  starts[0] = 0;
  for (int64_t piece = 0; piece < pieces; ++piece) starts[piece + 1] += starts[piece];
  share_range(call, pieces, 40 * kWords, [&](int64_t first, int64_t last) {
    for (int64_t word = first * kWords, at = starts[first]; word < std::min(words, last * kWords); ++word) {
      for (uint64_t left = bits[word]; left && at < capacity; left &= left - 1)
        positions[at++] = int32_t(64 * word + std::countr_zero(left));
    }
  });
  const int64_t found = std::min(starts[pieces], capacity);
  share_range(call, capacity - found, 0.3, [=](int64_t first, int64_t last) {
    std::fill(positions + found + first, positions + found + last, fill);
  });
  *call.result(1).shaped({}).ints() = int32_t(starts[pieces]);
}

// The indices of each row's largest or smallest elements, in order. Of equal ones, the lower index comes first.
void top_k(const Call& call) {
  const Array input = call.operand("input").shaped({kAny, kAny}), result = call.result().shaped({input[0], kAny});
  const int64_t size = input[1], k = result[1], room = 2 * k + 2 * kLanes;
  require(k > 0 && k <= size && size < (int64_t(1) << 31), "k is out of range");
  const float* const data = input.floats();
  int32_t* const indices = result.ints();
  const bool largest = call.integer("largest");
  share_range(call, input[0], double(size) / 2 + 100 * double(k), [=](int64_t first, int64_t last) {
    // A candidate is its key above the complement of its index, so that the better one is the greater number.
    const Scratch<int64_t> scratch(room + kLanes);
    int64_t* const candidates = scratch;
    for (int64_t row = first; row < last; ++row) {
      int64_t count = 0;
      int32_t bar = std::numeric_limits<int32_t>::min();
      const auto consider = [&](int64_t at, int real) {
        const Ints keys = order_keys(read(data + row * size + at, real), largest);
        for (int lane = 0; lane < real; ++lane) {
          candidates[count] = int64_t(keys[lane]) << 32 | ~uint32_t(at + lane), count += keys[lane] > bar;
        }
        if (count < room) return;
        std::nth_element(candidates, candidates + k - 1, candidates + count, std::greater<>());
        count = k, bar = int32_t(candidates[k - 1] >> 32);
      };
      int64_t at = 0;
      for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
        Ints beats{};
        UNROLL
        for (int part = 0; part < 4; ++part)
          beats |= order_keys(load(data + row * size + at + part * kLanes), largest) > bar;
        if (!any_lane(beats)) continue;
        for (int part = 0; part < 4; ++part) consider(at + part * kLanes, kLanes);
      }
      for (; at < size; at += kLanes) consider(at, lanes_of(size - at));
      std::nth_element(candidates, candidates + k - 1, candidates + count, std::greater<>());
      std::sort(candidates, candidates + k, std::greater<>());
      for (int64_t place = 0; place < k; ++place) indices[row * k + place] = int32_t(~uint32_t(candidates[place]));
    }
  });
}
