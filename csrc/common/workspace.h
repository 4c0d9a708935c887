// Scratch memory for the length of one call.
#pragma once

#include "common/view.h"

namespace fcl {

// Hands out uninitialised, cache-line-aligned memory and takes it all back when destroyed.
// A thread has one at a time.
class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // Faulting in fresh pages costs more than a small call does, so each thread keeps this much.
  static constexpr Index kRetainedBytes = Index{64} << 20;

  // Throws std::bad_alloc.
  void* allocate(Index count, Index element_bytes);

 private:
  Index retained_in_use_;
  void* newest_block_;
};

// Asks for huge pages behind a large buffer, which makes its first use several times cheaper.
void advise_huge_pages(void* data, Index bytes);

}  // namespace fcl
