// What the library exports. There is one library for each instruction set, so that no code is shared between them.
#include <sys/mman.h>

#include <exception>
#include <new>

#include "kernels.h"
#include "pool.h"
#include "processor.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// XLA gets its large buffers fresh from the system for each run, and huge pages make them far cheaper to touch.
// The hint covers whole huge pages, since a result is mostly a slice of one such buffer.
void ask_for_huge_pages([[maybe_unused]] const Array& result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.bytes),
                  bytes = uintptr_t(result.size() * result.item_bytes());
  const uintptr_t first = start & -kPage, last = (start + bytes + kPage - 1) & -kPage;
  if (bytes >= kPage / 4) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void run(const Call& call) {
  ask_for_huge_pages(call.result());
  const std::string_view name = call.text("kernel");
#define TRY(kernel) \
  if (name == #kernel) return kernel(call);
  EACH_KERNEL(TRY)
#undef TRY
  refuse("there is no such kernel");
}

XLA_FFI_Error* error(const XLA_FFI_CallFrame& frame, XLA_FFI_Error_Code code, const char* reason) {
  const std::string message = "jaxops kernel '" + std::string(Call(frame).text("kernel")) + "': " + reason;
  XLA_FFI_Error_Create_Args arguments{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(), code};
  return frame.api->XLA_FFI_Error_Create(&arguments);
}

}  // namespace

EXPORT XLA_FFI_Error* jaxops_handler(XLA_FFI_CallFrame* frame) {
  if (describes_handler(*frame)) return nullptr;
  try {
    run(Call(*frame));
    return nullptr;
  } catch (const std::bad_alloc&) {
    return error(*frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "out of memory");
  } catch (const std::exception& failure) {
    return error(*frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, failure.what());
  }
}

EXPORT int jaxops_processor_has(const char* instructions) { return processor_has(instructions); }

EXPORT void jaxops_start(int cores) { set_cores(cores); }
