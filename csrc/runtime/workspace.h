// Scratch memory for the length of one call.
#pragma once

#include "runtime/view.h"

namespace fcl {

// Hands out uninitialised, cache-line-aligned memory and takes it all back when destroyed.
// A thread has one at a time.
//
// Faulting in fresh pages costs as much as a tenth of a large call and more than all of a small
// one, so each thread keeps one block for its next call. The system may reclaim most of it at any
// time.
class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // Throws std::bad_alloc.
  void* allocate(Index count, Index element_bytes);

 private:
  Index kept_in_use_, total_bytes_;
  void* newest_block_;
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
