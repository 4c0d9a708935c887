#include "common/workspace.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace fcl {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = Index{2} << 20;

// AddressSanitizer can only guard buffers that are allocated one by one.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kRetain = false;
#else
constexpr bool kRetain = true;
#endif

char* allocate_block(Index bytes) {
  void* block = nullptr;
  const Index alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  if (posix_memalign(&block, alignment, bytes) != 0) throw std::bad_alloc();
  advise_huge_pages(block, bytes);
  return static_cast<char*>(block);
}

char* retained_block() {
  struct Free {
    void operator()(char* block) const { std::free(block); }
  };
  thread_local std::unique_ptr<char, Free> block;
  if (!block) block.reset(allocate_block(Workspace::kRetainedBytes));
  return block.get();
}

}  // namespace

Workspace::Workspace() : retained_in_use_(0), newest_block_(nullptr) {}

Workspace::~Workspace() {
  while (void* block = newest_block_) {
    newest_block_ = *static_cast<void**>(block);
    std::free(block);
  }
}

void* Workspace::allocate(Index count, Index element_bytes) {
  if (count < 0 || count > (Index{1} << 60) / element_bytes) throw std::bad_alloc();
  const Index bytes = count * element_bytes;
  if (kRetain && bytes <= kRetainedBytes - retained_in_use_) {
    char* data = retained_block() + retained_in_use_;
    retained_in_use_ += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
    return data;
  }
  // The first cache line of each block links it to the block before.
  char* block = allocate_block(kCacheLine + bytes);
  *reinterpret_cast<void**>(block) = newest_block_;
  newest_block_ = block;
  return block + kCacheLine;
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fcl
