// Reads the best labels off the beliefs that an upward pass of maxima has left.
//
// Only one row of each edge's table is needed, so searching it again is cheaper than keeping a
// pointer for every label on the way up.
#pragma once

#include "tree_crf/layouts.h"

namespace fcl::FCL_TARGET::crf {

// For its children to find, a node's labels replace the first vector of its beliefs. An absent
// node gets -1, which makes its children roots.
template <class Layout, class T>
void backtrack(const Call<T>& call, const Block& block, T* beliefs, Index* labels) {
  using V = Vector<T>;
  const Structure structure = call.structure;
  const Index rows = call.plan.rows, row_size = call.plan.row_size;
  const Index width = row_size / Layout::kLanes;
  const T* limit = call.scores.transitions + transitions_size(structure);
  const V none = broadcast(T(-1));
  for (const Step* step = block.end; step != block.begin;) {
    const Index node = (--step)->node, parent = step->parent;
    const auto [first, end] = rows_of(structure, block, *step);
    for (Index row = first; row < end; ++row) {
      const T* table = call.scores.transitions + table_offset(structure, row, node);
      const V above = parent < 0 ? none : load(beliefs + (parent * rows + row) * row_size);
      T* own = beliefs + (node * rows + row) * row_size;
      V best = broadcast(-kInfinity<T>), chosen = none;
      for (Index vector = 0; vector < width; ++vector) {
        const V score = load(own + vector * Layout::kLanes) +
                        Layout::table_row(table, limit, structure.label_count, above, vector);
        chosen = score > best ? Layout::labels(vector) : chosen;
        best = max(score, best);
      }
      chosen = best == Layout::across_labels(best, kLargest) ? chosen : broadcast(kInfinity<T>);
      store(own, Layout::across_labels(chosen, kSmallest));

      const Index sample = row * Layout::kSamples;
      const Index samples = min<Index>(Layout::kSamples, structure.batch - sample);
      for (Index lane = 0; lane < samples; ++lane) {
        labels[(sample + lane) * structure.nodes + node] = Index(own[lane]);
      }
    }
  }
}

}  // namespace fcl::FCL_TARGET::crf
