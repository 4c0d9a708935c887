// Loops over batches and arrays, for the code that is compiled once.
#pragma once

#include <algorithm>

#include "runtime/threads.h"
#include "runtime/workspace.h"

namespace fcl::tree_crf {

// Calls body(sample, job), with a fixed run of samples per job, so that no sum depends on the
// timing of threads. The body must not throw.
template <class Body>
void for_each_sample(Index batch, Index jobs, const Body& body) {
  auto run = [&](Index job) {
    for (Index sample = batch * job / jobs; sample < batch * (job + 1) / jobs; ++sample) {
      body(sample, job);
    }
  };
  const RangeFunction run_some = [](Index begin, Index end, void* context) {
    for (Index job = begin; job < end; ++job) (*static_cast<decltype(run)*>(context))(job);
  };
  run_workers(jobs, run_some, &run);
}

// `allowed` has `size` entries, and applies `repeats` times over.
template <class T>
void copy_where(const std::uint8_t* allowed, Index size, Index repeats, const T* source,
                T otherwise, T* result) {
  for (Index first = 0; first < repeats * size; first += size) {
    for (Index at = 0; at < size; ++at) {
      const T value = source[first + at];
      result[first + at] = allowed[at] ? value : otherwise;
    }
  }
}

template <class T>
T* allocate_filled(Workspace& workspace, Index count, T value) {
  T* values = allocate<T>(workspace, count);
  std::fill_n(values, count, value);
  return values;
}

}  // namespace fcl::tree_crf
