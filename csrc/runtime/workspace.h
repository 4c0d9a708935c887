// Scratch memory for the length of one call.
#pragma once

#include "runtime/threads.h"

namespace fcl {

struct KeptBlock;

// Hands out uninitialised, cache-line-aligned memory and takes it all back when destroyed.
//
// Faulting in fresh pages costs as much as a tenth of a large call and more than all of a small
// one, so each calling thread keeps one block for its next call. The system may reclaim most of it
// at any time.
class Workspace {
 public:
  // One that outlives the call takes no part of the kept block.
  explicit Workspace(bool outlives_call = false);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // Thread-safe. Throws std::bad_alloc.
  void* allocate(Index count, Index element_bytes);

 private:
  const bool outlives_call_;
  KeptBlock* kept_;  // Null if it has none.
  Index kept_in_use_, total_bytes_;
  void* newest_block_;
  SpinLock lock_;
};

// Always inlined, so that no copy built for one instruction set is shared with another.
template <class T>
inline __attribute__((always_inline)) T* allocate(Workspace& workspace, Index count) {
  return static_cast<T*>(workspace.allocate(count, sizeof(T)));
}

// The most bytes that any one call has asked for since the last reset. For tests and benchmarks.
Index workspace_peak(bool reset);

// Asks for huge pages behind a large buffer, which makes its first use several times cheaper.
void advise_huge_pages(void* data, Index bytes);

}  // namespace fcl
