// The best labelling for binary labels.
#pragma once

#include "crf/binary/binary.h"
#include "crf/math/extended.h"

namespace fcl::FCL_TARGET::crf {

class BinaryMaxProduct : Binary {
 public:
  explicit BinaryMaxProduct(const Call<float>& call) : Binary(call) {}

  bool decode(Index* labels) {
    return for_each_block([&](Index block, Index job) {
      if (!read_odds(block, job) || !choose(job)) return false;
      const Samples* chosen = bits(job);
      for (Index lane = 0, nodes = nodes_; lane < samples_in(block); ++lane) {
        Index* row = labels + (block * kSamples + lane) * nodes;
        for (Index node = 0; node < nodes; ++node) row[node] = chosen[node] >> int(lane) & 1;
      }
      return true;
    });
  }

 private:
  // The upward pass and the backtracking. Leaves the best labels in `bits`.
  bool choose(Index job) const {
    float* beliefs = scratch(job);
    Floats check{}, largest{};
    float lowest_score = 0;
    for (const Step* step = steps_; step != steps_ + nodes_; ++step) {
      prefetch_ahead(step, beliefs);
      float* own = beliefs + step->node * 2 * kSamples;
      const float *heard = incoming(*step, own), *table = scores_ + 4 * step->node;
      Rows messages;
      MaskOf<Floats> ones[2] = {};  // By the parent's label, with a bit per row.
      each([&](auto r) FCL_LAMBDA {
        const Floats odds = load(own + r * kLanes) + load(heard + r * kLanes);
        Floats best[2];
        unroll<2>([&](auto parent) FCL_LAMBDA {
          const Floats of_0 = min(-odds, Floats{}) + table[2 * parent];
          const Floats of_1 = min(odds, Floats{}) + table[2 * parent + 1];
          best[parent] = max(of_0, of_1);
          ones[parent] |= (of_1 > of_0) & std::int32_t(1 << r * kLanes);
        });
        messages[r] = best[1] - best[0];
        check += odds * 0;
        largest = max(magnitude(odds), largest);
      });
      lowest_score = min(lowest_score, min(min(table[0], table[1]), min(table[2], table[3])));
      receive(*step, beliefs, messages);
      unroll<2>([&](auto parent) FCL_LAMBDA {
        const auto placed = Vector<Samples>(ones[parent]) << lane_numbers<Samples>();
        const Samples word = across_lanes(placed, kSum)[0];
        __builtin_memcpy(own + parent, &word, sizeof(word));
      });
    }
    Samples* chosen = bits(job);
    chosen[-1] = 0;
    for (const Step* step = steps_ + nodes_; step != steps_;) {
      --step;
      Samples ones[2];
      __builtin_memcpy(ones, beliefs + step->node * 2 * kSamples, sizeof(ones));
      chosen[step->node] = (ones[0] & ~chosen[step->parent]) | (ones[1] & chosen[step->parent]);
    }
    // A huge score swallows the others, which matters if a table can rule its label out.
    const bool may_be_dead = any(offset_for(min(largest, broadcast(-lowest_score))) > 0);
    return !any(check != 0) && !may_be_dead;
  }
};

}  // namespace fcl::FCL_TARGET::crf
