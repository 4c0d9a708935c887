// A quicker way for binary labels on one tree, as in hierarchical multi-label classification.
//
// A belief is then one number, the log-odds of label 1. That halves the memory and the
// exponentials, and a block's labels are one word of bits per node. It covers only finite
// emissions, known labels and sums that do not underflow: for anything else it gives up, and the
// general passes take over.
#pragma once

#include "crf/passes/jobs.h"

namespace fcl::FCL_TARGET::crf {

// What sum-product and max-product have in common: the tables, the blocks of samples and their
// log-odds.
class Binary {
 protected:
  static constexpr int kSamples = binary_block_samples(kLanes);
  static constexpr int kRows = kSamples / kLanes;  // Independent vectors hide the latencies.
  using Rows = Floats[kRows];

  explicit Binary(const Call<float>& call)
      : call_(call),
        nodes_(call.structure.nodes),
        steps_(call.plan.steps),
        blocks_(ceil_div(call.structure.batch, kSamples)),
        jobs_(min(call.plan.jobs, blocks_)),
        // Node -1, the roots' parent, comes first, and transposing may run past the last.
        scratch_size_((nodes_ + 1 + kLanes) * 2 * kSamples),
        scratch_(allocate<float>(call.workspace, jobs_ * scratch_size_)),
        bits_(allocate<Samples>(call.workspace, jobs_ * (nodes_ + 1))),
        scores_(allocate<float>(call.workspace, 4 * nodes_)) {
    for (Index node = 0; node < nodes_; ++node) prepare_table(node);
  }

  template <class Body>
  static FCL_INLINE void each(const Body& body) {
    unroll<kRows>(body);
  }

  template <class Body>
  bool for_each_block(const Body& body) {
    for_each_by_job(blocks_, jobs_, [&](Index block, Index job) {
      if (call_.interrupts.pending()) return;
      if (__atomic_load_n(&usable_, __ATOMIC_RELAXED) && !body(block, job)) {
        __atomic_store_n(&usable_, false, __ATOMIC_RELAXED);
      }
    });
    return usable_;
  }

  Index samples_in(Index block) const {
    return min<Index>(kSamples, call_.structure.batch - block * kSamples);
  }

  // Two sets of rows a node: its emissions' and its messages' log-odds, or its two marginals.
  FCL_INLINE float* scratch(Index job) const {
    return scratch_ + job * scratch_size_ + 2 * kSamples;
  }
  FCL_INLINE Samples* bits(Index job) const { return bits_ + job * (nodes_ + 1) + 1; }

  // Spare lanes repeat the last sample.
  FCL_INLINE Index sample_at(Index block, int lane) const {
    return min(block * kSamples + lane, call_.structure.batch - 1);
  }

  static FCL_INLINE float top_of(const float* row) { return max(row[0], row[1]); }

  // Transposes the emissions' log-odds, and returns whether they are all finite.
  bool read_odds(Index block, Index job) const {
    constexpr Index kPiece = 256;  // Nodes whose log-odds stay in the first cache.
    const Index nodes = nodes_;
    Floats check{};  // Stays zero while all is finite.
    float odds[kLanes][kPiece] = {};
    for (Index first = 0; first < nodes; first += kPiece) {
      const Index count = min(kPiece, nodes - first);
      for (int row = 0; row < kRows; ++row) {
        for (int lane = 0; lane < kLanes; ++lane) {
          const Index sample = sample_at(block, row * kLanes + lane);
          const float* pairs = call_.scores.emissions + 2 * (sample * nodes + first);
          for (Index at = 0; at < count; ++at) odds[lane][at] = pairs[2 * at + 1] - pairs[2 * at];
        }
        for (Index at = 0; at < count; at += kLanes) {
          float* rows = scratch(job) + (first + at) * 2 * kSamples + row * kLanes;
          transpose_square([&](Index lane) FCL_LAMBDA { return odds[lane] + at; },
                           [&](Index node) FCL_LAMBDA { return rows + node * 2 * kSamples; });
          Floats sum{};
          unroll<kLanes>([&](auto lane) FCL_LAMBDA { sum += load(odds[lane] + at); });
          check += sum * 0;
        }
      }
    }
    return !any(check != 0);
  }

  static FCL_INLINE void receive(const Step& step, float* beliefs, const Rows& messages) {
    float* above = beliefs + step.parent * 2 * kSamples + kSamples;
    const float* before = (step.first_child | (step.parent < 0)) ? kZeros : above;
    each([&](auto r)
             FCL_LAMBDA { store(above + r * kLanes, load(before + r * kLanes) + messages[r]); });
  }

  static FCL_INLINE const float* incoming(const Step& step, const float* own) {
    return step.wave == 0 ? kZeros : own + kSamples;
  }

  FCL_INLINE void prefetch_ahead(const Step* step, const float* beliefs) const {
    const Step& later = step[min<Index>(4, steps_ + nodes_ - step - 1)];
    prefetch(beliefs + later.node * 2 * kSamples, 2 * kSamples);
    prefetch(beliefs + later.parent * 2 * kSamples + kSamples, kSamples);
  }

  static constexpr float kZeros[kSamples] = {};

  const Call<float>& call_;
  const Index nodes_;
  const Step* const steps_;
  const Index blocks_, jobs_, scratch_size_;
  float* const scratch_;
  Samples* const bits_;
  float* const scores_;  // A table per node, less the top of its row 0.
  double shifts_ = 0;    // The sum of those tops.

 private:
  // The gap between the tops of a table's two rows is added to each message. At 64, that rounds
  // the message to 4e-6. A wider gap would swallow more of it.
  static constexpr float kWidestGap = 64;

  // A root's table has the start scores in both rows.
  FCL_INLINE const float* table_row(Index node, int parent_label) const {
    const Structure& structure = call_.structure;
    if (structure.parents[node] >= 0) {
      return call_.scores.transitions + 4 * table_index(structure, 0, node) + 2 * parent_label;
    }
    const float* start = call_.scores.start;
    return start ? start_of(structure, start, node) : kZeros;
  }

  FCL_INLINE void prepare_table(Index node) {
    const float *first = table_row(node, 0), *second = table_row(node, 1);
    const float table[4] = {first[0], first[1], second[0], second[1]}, top = top_of(table);
    usable_ &= (__builtin_fabsf(top_of(table + 2) - top) <= kWidestGap) &
               !__builtin_isnan(table[0] + table[2]);
    shifts_ += top;
    for (int at = 0; at < 4; ++at) scores_[4 * node + at] = table[at] - top;
  }

  bool usable_ = true;
};

}  // namespace fcl::FCL_TARGET::crf
