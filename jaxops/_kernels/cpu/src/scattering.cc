// Writing by index. XLA first copies the updates into a layout of its own, and then writes one element at a time.
#include "kernels.h"
#include "pool.h"
#include "simd.h"

// Replaces rows of the data where they lie. A position out of range is dropped, and of equal ones the last wins.
void scatter_rows(const Call& call) {
  constexpr int64_t kAny = Array::kAny;
  const Array rows = call.result().shaped({kAny, kAny});
  require(call.operand("data").bytes == rows.bytes, "the data must be updated in place");
  const Array updates = call.operand("updates").typed({rows.type}).shaped({kAny, rows[1]});
  const int32_t* const positions = call.operand("positions").shaped({updates[0]}).ints();
  const int64_t count = updates[0], bytes = rows[1] * rows.item_bytes();
  // Each thread takes a range of the result and reads all the positions, so no two write the same row.
  const int threads = threads_for(call, double(count * bytes) / 8);
  share_tasks(threads, threads, [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);) {
      const int64_t first = rows[0] * task / threads, last = rows[0] * (task + 1) / threads;
      for (int64_t at = 0; at < count; ++at) {
        if (const int64_t row = positions[at]; first <= row && row < last)
          copy_bytes(rows.bytes + row * bytes, updates.bytes + at * bytes, bytes);
      }
    }
  });
}
