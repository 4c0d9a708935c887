// Runs a call's shards side by side. See batching.h.
#pragma once

#include "conv/op.h"
#include "conv/partial_gradients.h"

namespace fcl::FCL_TARGET::conv {

// make(number) gives a shard, which has run(slots) for each of its groups, and then finish().
template <class Shard, class Make>
Shard** run_shards(const Batching& batching, const Resources& resources, const Make& make) {
  Shard** const shards = allocate<Shard*>(resources.workspace, batching.shards);
  for (Index number = 0; number < batching.shards; ++number) shards[number] = make(number);
  Index unstarted = batching.shards, unfinished = batching.shards;
  struct Countdown {  // It also counts a shard that throws.
    Index& count;
    ~Countdown() { __atomic_fetch_sub(&count, 1, __ATOMIC_RELAXED); }
  };
  parallel_for(batching.shards, batching.shards, [&](Index number, Index) {
    __atomic_fetch_sub(&unstarted, 1, __ATOMIC_RELAXED);
    {
      const Countdown countdown{unfinished};
      const Range own = nth_part({0, batching.slots}, number, batching.shards);
      const Index groups = ceil_div(own.size(), batching.group);
      for (Index group = 0; group < groups; ++group)
        shards[number]->run(nth_part(own, group, groups));
      shards[number]->finish();
    }
    if (__atomic_load_n(&unstarted, __ATOMIC_RELAXED) == 0)
      resources.interrupts.poll_until_zero(&unfinished);
  });
  return shards;
}

// The weight gradients of each shard. The first one's are the result.
class ShardGradients {
 public:
  ShardGradients(const WeightGradients& results, const Batching& batching, Workspace& workspace)
      : shards_(batching.shards), gradients_(allocate<WeightGradients>(workspace, shards_)) {
    for (Index shard = 0; shard < shards_; ++shard) {
      gradients_[shard] = shard ? allocate_like(workspace, results) : results;
    }
  }

  const WeightGradients& operator[](Index shard) const { return gradients_[shard]; }

  void add_up() const {
    for (int source = 0; source < kSources; ++source) {
      const View<float, 3>& total = gradients_[0].weight[source];
      add_rows(total, {0, total.size[0]}, shards_ - 1, shards_,
               [&](Index index) { return gradients_[index + 1].weight[source].data; });
    }
  }

 private:
  const Index shards_;
  WeightGradients* const gradients_;
};

// 0, 1, 2 and so on.
inline Index* counting(Workspace& workspace, Index count) {
  Index* const numbers = allocate<Index>(workspace, count);
  for (Index number = 0; number < count; ++number) numbers[number] = number;
  return numbers;
}

}  // namespace fcl::FCL_TARGET::conv
