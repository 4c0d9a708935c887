#include "runtime/workspace.h"

#if defined(_WIN32)
#include <malloc.h>
#else
#include <sys/mman.h>
#endif

#include <atomic>
#include <cstdlib>
#include <new>
#include <utility>

namespace fcl {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = Index{2} << 20;

constexpr Index kFirmlyKeptBytes = Index{64} << 20;
constexpr Index kMostKeptBytes = Index{512} << 20;

// AddressSanitizer can only guard buffers that are allocated one by one.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kKeepBlock = false;
#else
constexpr bool kKeepBlock = true;
#endif

Index round_up(Index size, Index unit) { return (size + unit - 1) / unit * unit; }

#if defined(_WIN32)
void* allocate_aligned(Index bytes) { return _aligned_malloc(bytes, kCacheLine); }
void free_block(void* block) { _aligned_free(block); }
#else
void* allocate_aligned(Index bytes) {
  void* block = nullptr;
  return posix_memalign(&block, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) ? nullptr
                                                                                    : block;
}
void free_block(void* block) { std::free(block); }
#endif

char* allocate_block(Index bytes) {
  void* const block = allocate_aligned(bytes);
  if (block == nullptr) throw std::bad_alloc();
  advise_huge_pages(block, bytes);
  return static_cast<char*>(block);
}

struct KeptBlock {
  char* data = nullptr;  // Allocated on first use.
  Index bytes = kFirmlyKeptBytes;
  ~KeptBlock() { free_block(data); }
};
thread_local KeptBlock kept;

std::atomic<Index> peak_bytes{0};

}  // namespace

Workspace::Workspace() : kept_in_use_(0), total_bytes_(0), newest_block_(nullptr) {}

Workspace::~Workspace() {
  if (total_bytes_ > peak_bytes.load(std::memory_order_relaxed)) peak_bytes = total_bytes_;
  while (void* block = newest_block_) {
    newest_block_ = *static_cast<void**>(block);
    free_block(block);
  }
  if (total_bytes_ > kept.bytes && total_bytes_ <= kMostKeptBytes) {
    free_block(std::exchange(kept.data, nullptr));
    kept.bytes = round_up(total_bytes_, kFirmlyKeptBytes);
  } else if (kept_in_use_ > kFirmlyKeptBytes) {
#if defined(MADV_FREE)
    madvise(kept.data + kFirmlyKeptBytes, kept.bytes - kFirmlyKeptBytes, MADV_FREE);
#endif
  }
}

void* Workspace::allocate(Index count, Index element_bytes) {
  if (count < 0 || count > (Index{1} << 56) / element_bytes) throw std::bad_alloc();
  const Index bytes = count * element_bytes, whole_lines = round_up(bytes, kCacheLine);
  total_bytes_ += whole_lines;
  if (kKeepBlock && whole_lines <= kept.bytes - kept_in_use_) {
    if (kept.data == nullptr) kept.data = allocate_block(kept.bytes);
    return kept.data + std::exchange(kept_in_use_, kept_in_use_ + whole_lines);
  }
  // The first cache line of each block links it to the block before.
  char* block = allocate_block(kCacheLine + bytes);
  *reinterpret_cast<void**>(block) = newest_block_;
  newest_block_ = block;
  return block + kCacheLine;
}

Index workspace_peak(bool reset) { return reset ? peak_bytes.exchange(0) : peak_bytes.load(); }

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fcl
