// The convolution engine as its users see it: a forward pass that hands its sums to an epilogue,
// and a backward pass for the data and the weights. Both layouts implement them.
//
// A pass lives in the workspace and is never destroyed. It can run any number of times.
#pragma once

#include <new>

#include "conv/maps.h"
#include "conv/report.h"
#include "conv/weight_cache.h"

namespace fcl::FCL_TARGET::conv {

template <class T, class... Arguments>
T* make(Workspace& workspace, Arguments&&... arguments) {
  return new (allocate<T>(workspace, 1)) T(static_cast<Arguments&&>(arguments)...);
}

struct Memory {
  Workspace& workspace;
  WeightCache& weights;
};

// The slots that a run covers, in rising order.
struct Slots {
  const Index* list;
  Index count;
};

// A null source counts as zeros. If the pass `reads_norms`, the others must have been measured.
struct Sources {
  const Maps* maps[kSources];
};

// Some of one slot's sums, while they are in cache. Those of a row of the output's maps at a site
// lie at data + (row - rows.begin) * row_stride + site.offset.
struct Site {
  Index position, offset;
};
struct Sums {
  Index slot;
  Range rows;
  const Site* sites;
  Index site_count;
  const float* data;
  Index row_stride;
  // The next sums. An epilogue with time to spare fetches two panels of them at each site.
  Lookahead next{};
};

// An epilogue should prefetch its maps this far past a site: about two tiles along the line.
constexpr Index kPositionsAhead = 12;

// Takes every sum once, on any of the pass's threads.
struct Epilogue {
  virtual void operator()(const Sums& sums) const = 0;
};

// How much rounding error the caller can bear. A Winograd tile's error is in proportion to its
// growth and to the largest sum that any of its pixels could cause. The tile is accurate enough if
// their product is within `absolute`. It also is if its growth is within `growth`, provided that
// its quietest output could have a sum within `contrast` of the largest; beyond that, the growth
// must be smaller in proportion. Any other tile falls back to the direct algorithm.
struct Tolerance {
  float absolute, growth, contrast;
  float gain[kSources];      // From the norm of a pixel to the size of the sums that it causes.
  const float* sensitivity;  // For each slot, what `absolute` is divided by. Null is 1.
};

class ForwardPass {
 public:
  virtual void run(Slots slots, const Sources& sources, const Tolerance& tolerance,
                   const Epilogue& epilogue) = 0;

  bool reads_norms = false;
  Report report{};
};

struct WeightGradients {
  View<float, 3> weight[kSources];  // Contiguous. Those that the request wants must be present.

  Sources needed_of(const Sources& sources) const {
    return {
        {weight[0].data ? sources.maps[0] : nullptr, weight[1].data ? sources.maps[1] : nullptr}};
  }
};

class BackwardPass {
 public:
  // Adds to the maps in `grad_sources` that are not null, which the request must want. If the pass
  // `reads_norms`, `grad_output` must have been measured too.
  virtual void run(Slots slots, const Maps& grad_output, const Sources& sources,
                   const Sources& grad_sources) = 0;

  // Leaves the sum over all runs in the problem's rows of the weight gradients.
  virtual void finish() = 0;

  bool reads_norms = false;
  Report report{};
};

namespace blocked {
ForwardPass* make_forward(const Problem& problem, const Request& request, Memory memory);
BackwardPass* make_backward(const Problem& problem, const Request& request,
                            const WeightGradients& gradients, Memory memory);
}  // namespace blocked

namespace nchw {
ForwardPass* make_forward(const Problem& problem, const Request& request, Memory memory);
BackwardPass* make_backward(const Problem& problem, const Request& request,
                            const WeightGradients& gradients, Memory memory);
}  // namespace nchw

inline ForwardPass* make_forward(const Problem& problem, const Request& request, Memory memory) {
  return (request.layout.pixels_in_lanes ? nchw::make_forward : blocked::make_forward)(
      problem, request, memory);
}

inline BackwardPass* make_backward(const Problem& problem, const Request& request,
                                   const WeightGradients& gradients, Memory memory) {
  return (request.layout.pixels_in_lanes ? nchw::make_backward : blocked::make_backward)(
      problem, request, gradients, memory);
}

// Calls pack(item, worker) on each item that no thread has claimed, and waits for the others.
template <class Pack>
void pack_together(PackedWeights& weights, Index items, Index threads, const Pack& pack) {
  const auto is_finished = [&] {
    return __atomic_load_n(&weights.finished, __ATOMIC_ACQUIRE) == items;
  };
  if (is_finished()) return;
  parallel_for(items, threads, [&](Index, Index worker) {
    const Index item = __atomic_fetch_add(&weights.claimed, 1, __ATOMIC_RELAXED);
    if (item >= items) return;
    pack(item, worker);
    __atomic_fetch_add(&weights.finished, 1, __ATOMIC_RELEASE);
  });
  while (!is_finished()) yield_thread();
}

}  // namespace fcl::FCL_TARGET::conv
