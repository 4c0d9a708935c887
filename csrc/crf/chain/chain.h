// A quicker way for a few chains with few labels, as in a hidden Markov model over one long series.
//
// Each step then waits for the one before, so what counts is its latency. These kernels take one
// sample at a time, in rows of one or two vectors, with no order of steps and no batches of edges.
#pragma once

#include "crf/passes/jobs.h"

namespace fcl::FCL_TARGET::crf {

// What sum-product and max-product have in common. `Size` is the constant size of a row.
template <class T, class Size>
class alignas(64) Chain {
 protected:
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kSize = Size{}, kVectors = kSize / kLanes;
  static constexpr Index kStepsPerPoll = 1 << 15;  // About a millisecond's worth.

  explicit Chain(const Call<T>& call)
      : call(call),
        structure(call.structure),
        size(structure.label_count),
        layout(call, true),
        nodes(allocate<Index>(call.workspace, structure.mask ? structure.nodes : 0)) {
    layout.read_from({}, call.scores.emissions);
  }

  // Finds the sample's present nodes, and returns their count.
  Index begin_sample(Index new_sample) {
    sample = new_sample;
    if (!structure.mask) return structure.nodes;
    Index count = 0;
    for (Index depth = 0; depth < structure.nodes; ++depth) {
      nodes[count] = unmasked_node(depth);
      count += is_present(structure, sample, nodes[count]);
    }
    return count;
  }

  // The root has depth 0.
  FCL_INLINE Edge edge_at(Index depth) const {
    return {nullptr, sample, structure.mask ? nodes[depth] : unmasked_node(depth), 0, 0, 0, 1, 1};
  }

  FCL_INLINE bool is_interrupted(Index depth) const {
    return depth % kStepsPerPoll == 0 && call.interrupts.pending();
  }

  // A padded row of the table for each label of the parent, or of its transpose.
  void copy_table(bool transposed, T* rows) const {
    fill_row(rows, size * kSize, -kInfinity<T>);
    for (Index parent = 0; parent < size; ++parent) {
      for (Index child = 0; child < size; ++child) {
        rows[transposed ? child * kSize + parent : parent * kSize + child] =
            call.scores.transitions[parent * size + child];
      }
    }
  }

  // Calls body(i, the offset of vector i in a row).
  template <class Body>
  static FCL_INLINE void each(const Body& body) {
    unroll<kVectors>([&](auto i) FCL_LAMBDA { body(i, Index(i * kLanes)); });
  }

  static FCL_INLINE V largest_of(const V (&row)[kVectors]) {
    return across_lanes(max(row[0], row[kVectors - 1]), kLargest);
  }

  const Call<T>& call;
  const Structure structure;
  const Index size;
  LabelsInLanes<T> layout;
  Index* const nodes;  // By depth, if there is a mask.
  Index sample = 0;

 private:
  FCL_INLINE Index unmasked_node(Index depth) const {
    return structure.reverse ? structure.nodes - 1 - depth : depth;
  }
};

}  // namespace fcl::FCL_TARGET::crf
