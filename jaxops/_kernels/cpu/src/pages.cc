#include "pages.h"

#include "kernels.h"

// The results are a workspace, which later calls fill with temporaries. Every kernel's first result is advised anyway.
void leave_unwritten(const Call& call) {
  for (int64_t at = 1; at < call.result_count(); ++at) {
    const Array block = call.result(at);
    ask_for_huge_pages(block.bytes, block.size() * block.item_bytes());
  }
}

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

namespace {

constexpr uintptr_t kHugePage = 2 << 20;

bool is_resident(uintptr_t page) {
  unsigned char state = 0;
  return !mincore(reinterpret_cast<void*>(page), 1, &state) && state & 1;
}

}  // namespace

void ask_for_huge_pages(const char* start, int64_t bytes) {
  const uintptr_t first = (uintptr_t(start) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (uintptr_t(start) + uintptr_t(bytes)) & -kHugePage;
  // Advice outlasts the buffer, and on the heap the program's own objects would inherit it.
  if (end <= first || first < uintptr_t(sbrk(0)) || is_resident(end - kHugePage)) return;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}
#else
void ask_for_huge_pages(const char*, int64_t) {}
#endif
