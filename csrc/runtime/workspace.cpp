#include "runtime/workspace.h"

#if defined(_WIN32)
#include <malloc.h>
#else
#include <sys/mman.h>
#endif

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <new>
#include <utility>

namespace fcl {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = Index{2} << 20;

constexpr Index kFirmlyKeptBytes = Index{64} << 20;
constexpr Index kMostKeptBytes = Index{512} << 20, kMostSpareBytes = Index{256} << 20;

// AddressSanitizer can only guard buffers that are allocated one by one.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kKeepBlock = false;
#else
constexpr bool kKeepBlock = true;
#endif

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

void allow_reclaiming([[maybe_unused]] char* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_FREE)
  madvise(data, bytes, MADV_FREE);
#endif
}

// The first cache line of each block of a workspace.
struct Header {
  Header* older;
  Index bytes;
};

// The large blocks of workspaces that outlived their calls. A loop that caches its weights anew in
// each round finds them here, and takes no page faults. The system may reclaim their pages.
class Spares {
 public:
  // Null if there is none of that size.
  Header* take(Index bytes) {
    const std::lock_guard guard(lock_);
    for (Header** link = &newest_; *link; link = &(*link)->older) {
      if ((*link)->bytes == bytes) return std::exchange(*link, (*link)->older);
    }
    return nullptr;
  }

  // Frees the oldest to stay within the limit.
  void keep(Header* block) {
    allow_reclaiming(reinterpret_cast<char*>(block) + kHugePage,
                     (block->bytes / kHugePage - 1) * kHugePage);
    const std::lock_guard guard(lock_);
    block->older = std::exchange(newest_, block);
    Index total = 0;
    Header** link = &newest_;
    while (*link && (total += (*link)->bytes) <= kMostSpareBytes) link = &(*link)->older;
    while (*link) free_block(std::exchange(*link, (*link)->older));
  }

 private:
  Header* newest_ = nullptr;
  SpinLock lock_{};
} spares;

std::atomic<Index> peak_bytes{0};

}  // namespace

struct KeptBlock {
  char* data = nullptr;  // Allocated on first use.
  Index bytes = kFirmlyKeptBytes;
  bool is_lent = false;  // A signal handler may make a call while another is under way.

  ~KeptBlock() { free_block(data); }

  static KeptBlock* borrow() {
    thread_local KeptBlock block;
    return std::exchange(block.is_lent, true) ? nullptr : &block;
  }
};

Workspace::Workspace(bool outlives_call)
    : outlives_call_(outlives_call),
      kept_(kKeepBlock && !outlives_call ? KeptBlock::borrow() : nullptr),
      kept_in_use_(0),
      total_bytes_(0),
      newest_block_(nullptr),
      lock_{} {}

Workspace::~Workspace() {
  if (total_bytes_ > peak_bytes.load(std::memory_order_relaxed)) peak_bytes = total_bytes_;
  while (Header* block = static_cast<Header*>(newest_block_)) {
    newest_block_ = block->older;
    kKeepBlock && outlives_call_ && block->bytes >= kHugePage ? spares.keep(block)
                                                              : free_block(block);
  }
  if (kept_ == nullptr) return;
  kept_->is_lent = false;
  if (total_bytes_ > kept_->bytes && total_bytes_ <= kMostKeptBytes) {
    free_block(std::exchange(kept_->data, nullptr));
    kept_->bytes = round_up(total_bytes_, kFirmlyKeptBytes);
  } else if (kept_in_use_ > kFirmlyKeptBytes) {
    allow_reclaiming(kept_->data + kFirmlyKeptBytes, kept_->bytes - kFirmlyKeptBytes);
  }
}

void* Workspace::allocate(Index count, Index element_bytes) {
  if (count < 0 || count > (Index{1} << 56) / element_bytes) throw std::bad_alloc();
  const Index bytes = count * element_bytes, whole_lines = round_up(bytes, kCacheLine);
  const std::lock_guard guard(lock_);
  total_bytes_ += whole_lines;
  if (kept_ && whole_lines <= kept_->bytes - kept_in_use_) {
    if (kept_->data == nullptr) kept_->data = allocate_block(kept_->bytes);
    return kept_->data + std::exchange(kept_in_use_, kept_in_use_ + whole_lines);
  }
  Header* block = outlives_call_ ? spares.take(kCacheLine + bytes) : nullptr;
  if (block == nullptr) block = reinterpret_cast<Header*>(allocate_block(kCacheLine + bytes));
  *block = {static_cast<Header*>(newest_block_), kCacheLine + bytes};
  newest_block_ = block;
  return reinterpret_cast<char*>(block) + kCacheLine;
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
