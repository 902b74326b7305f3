// Joining padded arrays. XLA would copy their padding too, and compile a kernel of its own for each such join.
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "simd.h"

// The first "count" operands are [outer, capacity, inner]. Their real parts, whose lengths are in the operand "sizes",
// follow each other along the middle axis. The rest of the result is left as it lay in memory.
void concatenate_real(const Call& call) {
  constexpr int64_t kAny = Array::kAny;
  struct Part {
    const char* bytes;
    int64_t step, real;
  };
  const Array result = call.result().shaped({kAny, kAny, kAny});
  const int64_t count = call.integer("count"), slice = result[2] * result.item_bytes();
  std::vector<Part> parts;
  int64_t capacity = 0, real = 0;
  for (int64_t at = 0; at < count; ++at) {
    const Array part = call.operand_at(at).typed({result.type}).shaped({result[0], kAny, result[2]});
    parts.push_back({part.bytes, part[1] * slice, call.true_size(at, part[1]) * slice});
    capacity += part[1], real += parts.back().real;
  }
  result.shaped({kAny, capacity, kAny});
  share_range(call, result[0] * real, 1. / 8, [&](int64_t first, int64_t last) {
    for (int64_t row = first / real, start = row * real; start < last; ++row) {
      char* const target = result.bytes + row * capacity * slice;
      for (const Part& part : parts) {
        const int64_t from = std::max(start, first), to = std::min(start + part.real, last);
        if (from < to)
          copy_bytes(target + (from - row * real), part.bytes + row * part.step + (from - start), to - from);
        start += part.real;
      }
    }
  });
}
