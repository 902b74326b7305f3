// Reading by index. An index that is out of range gives the value in the operand "fill".
#include "kernels.h"
#include "pool.h"
#include "simd.h"

namespace {

constexpr int64_t kAny = Array::kAny;

// Calls `work` with the indices as their own type.
template <class Work>
void with_indices(const Array& indices, const Work& work) {
  indices.typed({kS32, kS64}).type == kS32 ? work(indices.as<const int32_t>()) : work(indices.as<const int64_t>());
}

// It is less than `size` only if the index is in range. It has no branch, since signs may be mixed at random.
template <bool Wraps>
INLINE uint64_t position(int64_t index, int64_t size) {
  return uint64_t(Wraps ? index + (size & (index >> 63)) : index);
}

// Elements of one row, a batch at a time, so that vectors check the indices. It returns how many it has picked: it
// stops before the batch with the first index that is out of range.
template <bool Wraps, class Item, class Index>
int64_t pick_batches(const Item* from, int64_t size, const Index* indices, int64_t count, Item* to) {
  using Unsigned = std::make_unsigned_t<Index>;
  typedef Unsigned Indices __attribute__((vector_size(kVectorBytes)));
  constexpr int kCount = kVectorBytes / sizeof(Index), kBatch = 32, kSign = 8 * sizeof(Index) - 1;
  if (size > std::numeric_limits<Index>::max()) return 0;
  int64_t done = 0;
  for (; done + kBatch <= count; done += kBatch) {
    Unsigned wrapped[kBatch];
    Indices signs{};
    UNROLL
    for (int at = 0; at < kBatch; at += kCount) {
      Indices places = load<Indices>(indices + done + at);
      if constexpr (Wraps) store(wrapped + at, places += -(places >> kSign) & Unsigned(size));
      signs |= places | (Unsigned(size - 1) - places);
    }
    if (any_lane(Ints(signs >> kSign))) break;
    const Unsigned* places = Wraps ? wrapped : reinterpret_cast<const Unsigned*>(indices + done);
    asm("" : "+r"(places) : : "memory");  // reading them from memory is faster than from the vectors' lanes
    UNROLL
    for (int at = 0; at < kBatch; ++at) to[done + at] = from[places[at]];
  }
  return done;
}

// One element from each of `count` columns of a matrix, or all from its one column.
// Most indices are not negative, so a run counts from the end only once it has met one that is.
template <class Item, class Index>
void pick_run(const Item* from, int64_t size, int64_t inner, const Index* indices, int64_t count, Item fill, Item* to) {
  constexpr int64_t kAhead = 64;
  int64_t done = inner == 1 ? pick_batches<false>(from, size, indices, count, to) : 0;
  if (inner == 1) done += pick_batches<true>(from, size, indices + done, count - done, to + done);
  const auto each = [&](const auto& pick) __attribute__((always_inline)) {
    int64_t at = done;
    for (; at < count && uint64_t(int64_t(indices[at])) < uint64_t(size); ++at)
      to[at] = pick(at, indices[at], std::false_type{});
    for (; at < count; ++at) {
      const uint64_t row = position<true>(indices[at], size);
      to[at] = row < uint64_t(size) ? pick(at, int64_t(row), std::true_type{}) : fill;
    }
  };
  if (inner == 1) return each([=](int64_t, int64_t row, auto) { return from[row]; });
  each([=](int64_t at, int64_t row, auto wraps) {
    const int64_t later = std::min(at + kAhead, count - 1);
    prefetch(from + later, int64_t(position<wraps>(indices[later], size) * uint64_t(inner) * sizeof(Item)));
    return from[row * inner + at];
  });
}

template <class Item>
void pick_elements(const Call& call, const Array& data, const Array& indices) {
  const int64_t size = data[1], count = indices[1], inner = data[2], each = count * inner;
  const Item *const items = data.as<const Item>(),
                    fill = *call.operand("fill").typed({data.type}).shaped({}).as<Item>();
  Item* const result = call.result().typed({data.type}).shaped({data[0], count, inner}).as<Item>();
  with_indices(indices, [&](auto* given) {
    share_range(call, indices.size(), 3, [=](int64_t first, int64_t last) {
      for (int64_t end; first < last; first = end) {
        // A run stays within one matrix of the data, and within one row of the indices unless those are single.
        const Item* const from = items + first / each * size * inner + first % inner;
        const int64_t span = inner == 1 ? each : inner;
        end = std::min(last, (first / span + 1) * span);
        if (inner == 1 && size <= count) {  // the whole of the next row will be needed, in no order
          for (int64_t at = 0; at < size * int64_t(sizeof(Item)); at += kLine) prefetch(from + size, at);
        }
        pick_run(from, size, inner, given + first, end - first, fill, result + first);
      }
    });
  });
}

// A source that is null gives a slice of `fill`.
__attribute__((noinline)) void copy_slices(const char* const* sources, int64_t count, int64_t bytes,
                                           std::span<const char> fill, char* to) {
  constexpr int64_t kLong = 512;  // bytes that repay a call
  for (int64_t at = 0; at < count; ++at, to += bytes) {
    if (!sources[at]) {
      for (char* item = to; item < to + bytes;) item = std::copy(fill.begin(), fill.end(), item);
    } else if (bytes >= kLong) {
      std::memcpy(to, sources[at], size_t(bytes));
    } else {
      copy_bytes(to, sources[at], bytes);
    }
  }
}

}  // namespace

// From [outer, size, inner], one element for each index of [outer, count, inner].
void gather_elements(const Call& call) {
  const Array data = call.operand("data").shaped({kAny, kAny, kAny});
  const Array indices = call.operand("indices").shaped({data[0], kAny, data[2]});
  switch (data.item_bytes()) {
    case 1:
      return pick_elements<uint8_t>(call, data, indices);
    case 2:
      return pick_elements<uint16_t>(call, data, indices);
    case 4:
      return pick_elements<uint32_t>(call, data, indices);
    default:
      return pick_elements<uint64_t>(call, data, indices);
  }
}

// The weighted sum of an element of [outer, size, inner] for each index of [outer, inner], and the sum of the weights.
// An index that equals "ignored" counts for nothing, and one that is out of range gives NaN.
void sum_picks(const Call& call) {
  constexpr int64_t kPiece = 2048;  // fixed, so that the order of the sum does not depend on the threads
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  const Array data = call.operand("data").shaped({kAny, kAny, kAny});
  const Array indices = call.operand("indices").shaped({data[0], data[2]});
  const int64_t size = data[1], inner = data[2], across = divide_up(inner, kPiece), pieces = data[0] * across;
  const float *const items = data.floats(), *const weights = call.optional("weights").shaped({size}).floats();
  const auto ignored = call.integers("ignored");
  const Scratch<double> sums(2 * pieces);
  with_indices(indices, [&](auto* given) {
    share_range(call, pieces, 4. * double(std::min(inner, kPiece)), [&](int64_t first, int64_t last) {
      const Scratch<float> picked(kPiece);
      for (int64_t piece = first; piece < last; ++piece) {
        const int64_t outer = piece / across, start = piece % across * kPiece, count = std::min(kPiece, inner - start);
        auto* const own = given + outer * inner + start;
        pick_run(items + outer * size * inner + start, size, inner, own, count, kNaN, &picked[0]);
        double total = 0, weight_total = 0;
        int64_t at = 0;
        if (!weights && ignored.empty()) {
          Floats lanes{};
          for (; at + kLanes <= count; at += kLanes) lanes += load(picked + at);
          total = lane_sum(lanes), weight_total = double(at);
        }
        for (; at < count; ++at) {
          if (!ignored.empty() && own[at] == ignored[0]) continue;
          const uint64_t row = position<true>(own[at], size);
          const float weight = !weights ? 1 : row < uint64_t(size) ? weights[row] : kNaN;
          total += weight * picked[at], weight_total += weight;
        }
        sums[2 * piece] = total, sums[2 * piece + 1] = weight_total;
      }
    });
  });
  float* const result = call.result().shaped({2}).floats();
  for (int which = 0; which < 2; ++which) {
    double total = 0;
    for (int64_t piece = 0; piece < pieces; ++piece) total += sums[2 * piece + which];
    result[which] = float(total);
  }
}

// From [outer, *sizes, inner], a slice for each tuple of the indices, [count, sizes].
void gather_slices(const Call& call) {
  constexpr int64_t kBatch = 32;  // slices are found first and copied after, so that the reads from memory overlap
  const Array data = call.operand("data"), indices = call.operand("indices");
  require(data.shape.size() >= 3, "the data must have an axis to index");
  const auto sizes = data.shape.subspan(1, data.shape.size() - 2);
  const int64_t depth = int64_t(sizes.size()), count = indices.shaped({kAny, depth})[0];
  const int64_t item = data.item_bytes(), bytes = data.shape.back() * item;
  const char* const fill = call.operand("fill").typed({data.type}).shaped({}).bytes;
  char* const result = call.result().typed({data.type}).shaped({data[0], count, data.shape.back()}).bytes;
  with_indices(indices, [&](auto* given) {
    share_range(call, data[0] * count, 12 + double(bytes) / 8, [&, bytes](int64_t first, int64_t last) {
      for (bool is_plain = true; first < last; first += kBatch) {
        const char* sources[kBatch];
        const int64_t batch = std::min(kBatch, last - first);
        const auto find = [&](auto from_the_end) {
          bool all_inside = true;
          for (int64_t at = 0, outer = first / count, tuple = first % count; at < batch; ++at) {
            uint64_t slice = uint64_t(outer);
            bool inside = true;
            for (int64_t axis = 0; axis < depth; ++axis) {
              const uint64_t place = position<from_the_end>(given[tuple * depth + axis], sizes[axis]);
              slice = slice * uint64_t(sizes[axis]) + place, inside &= place < uint64_t(sizes[axis]);
            }
            prefetch(sources[at] = inside ? data.bytes + slice * uint64_t(bytes) : nullptr);
            all_inside &= inside;
            if (++tuple == count) tuple = 0, ++outer;
          }
          return all_inside;
        };
        if (!(is_plain = is_plain && find(std::false_type{}))) find(std::true_type{});  // as in pick_run
        copy_slices(sources, batch, bytes, {fill, size_t(item)}, result + first * bytes);
      }
    });
  });
}

// The least and the greatest index.
void index_range(const Call& call) {
  const Array indices = call.operand("indices");
  std::atomic<int64_t> least{std::numeric_limits<int64_t>::max()}, most{std::numeric_limits<int64_t>::min()};
  with_indices(indices, [&]<class Index>(const Index* given) {
    share_range(call, indices.size(), 0.5, [&](int64_t first, int64_t last) {
      typedef Index Indices __attribute__((vector_size(kVectorBytes)));
      constexpr int64_t kCount = kVectorBytes / sizeof(Index);
      Indices lows = Indices{} + given[first], highs = lows;
      for (; first + kCount <= last; first += kCount) {
        const Indices next = load<Indices>(given + first);
        lows = next < lows ? next : lows, highs = next > highs ? next : highs;
      }
      Index low = lows[0], high = highs[0];
      for (int lane = 1; lane < kCount; ++lane)
        low = std::min<Index>(low, lows[lane]), high = std::max<Index>(high, highs[lane]);
      for (; first < last; ++first) low = std::min(low, given[first]), high = std::max(high, given[first]);
      for (int64_t known = least.load(); low < known && !least.compare_exchange_weak(known, low);) {
      }
      for (int64_t known = most.load(); high > known && !most.compare_exchange_weak(known, high);) {
      }
    });
    Index* const result = call.result().typed({indices.type}).shaped({2}).template as<Index>();
    result[0] = Index(least.load()), result[1] = Index(most.load());
  });
}
