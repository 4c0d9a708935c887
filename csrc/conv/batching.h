// How a call's batch is laid out and shared among threads.
#pragma once

#include "conv/plan.h"

namespace fcl::conv {

// The slots are cut into *shards*, which run side by side and never wait for each other. Either
// there is one shard, on which all threads cooperate, or each has one thread. A shard goes through
// its slots a *group* at a time, so that its maps stay in cache.
struct Batching {
  Layout layout;
  Index slots;
  Index shards, threads;  // The threads of one shard.
  Index group, groups;    // The slots of a group, and the groups of the largest shard.
};

// Weights up to this size stay in the shared cache once packed, at up to nine times their size.
constexpr Index kSmallWeightBytes = 512 << 10;

struct Workload {
  Index lanes, threads, batch;
  Index pixels;        // Of one output map.
  Index weight_bytes;  // Before packing.
  Index may_share_slots, trains_weights;
};

// Gives the cycles of a whole call.
struct Estimator {
  virtual double operator()(const Batching& batching) const = 0;
};

// With a `layout`, only the split is chosen.
Batching choose_batching(const Workload& workload, const Estimator& estimate,
                         const Layout* layout = nullptr);

// The fields of a request that follow from the batching, for a pass that runs `steps` times on
// each group. With `cached`, later calls use the same packed weights.
Request request_for(const Batching& batching, Index lanes, Index steps, bool cached);

}  // namespace fcl::conv
