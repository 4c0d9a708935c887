// Reads the best labels off the beliefs that an upward pass of maxima has left.
//
// Only one row of each edge's table is needed, so searching it again is cheaper than keeping a
// pointer for every label on the way up.
#pragma once

#include "tree_crf/layouts.h"

namespace fcl::FCL_TARGET::crf {

// Transposes the labels out of rows of many samples.
inline void unpack_labels(const Call<float>& call, const Block& block, const float* beliefs,
                          Index* labels) {
  typedef Index Indices __attribute__((vector_size(kLanes * sizeof(Index))));
  const Index nodes = call.structure.nodes, row_size = call.plan.row_size;
  for (Index first = 0; first < nodes; first += kLanes) {
    const Index count = min<Index>(kLanes, nodes - first);
    for (Index row = block.first_row; row < block.end_row; ++row) {
      Floats chosen[kLanes];
      unroll<kLanes>([&](auto lane) FCL_LAMBDA {
        const Index node = first + min<Index>(lane, count - 1);
        chosen[lane] = load(beliefs + (node * call.plan.rows + row) * row_size);
      });
      transpose(chosen);
      for (Index lane = 0; lane < min<Index>(kLanes, call.structure.batch - row * kLanes); ++lane) {
        const Indices wide =
            __builtin_convertvector(__builtin_convertvector(chosen[lane], MaskOf<Floats>), Indices);
        Index* destination = labels + (row * kLanes + lane) * nodes + first;
        if (count == kLanes) {
          __builtin_memcpy(destination, &wide, sizeof(wide));
        } else {
          for (Index at = 0; at < count; ++at) destination[at] = Index(chosen[lane][at]);
        }
      }
    }
  }
}

// For its children to find, a node's labels replace the first vector of its beliefs. An absent
// node gets -1, which makes its children roots.
template <class Layout, class T>
void backtrack(const Call<T>& call, const Block& block, T* beliefs, Index* labels) {
  using V = Vector<T>;
  const Structure structure = call.structure;
  const Index rows = call.plan.rows, row_size = call.plan.row_size;
  const Index width = row_size / Layout::kLanes;
  const T* limit = call.scores.transitions + transitions_size(structure);
  for (const Step* step = block.end; step != block.begin;) {
    const Index node = (--step)->node, parent = step->parent;
    const auto [first, end] = rows_of(structure, block, *step);
    for (Index row = first; row < end; ++row) {
      T* own = beliefs + (node * rows + row) * row_size;
      if (parent >= 0) {
        const T* table = call.scores.transitions + table_offset(structure, row, node);
        const T* above = beliefs + (parent * rows + row) * row_size;
        Layout::add_table_row(table, limit, structure.label_count, above, own);
      }
      V best = broadcast(-kInfinity<T>), chosen = broadcast(T(-1));
      for (Index vector = 0; vector < width; ++vector) {
        const V score = load(own + vector * Layout::kLanes);
        chosen = score > best ? Layout::labels(vector) : chosen;
        best = max(score, best);
      }
      if constexpr (Layout::kSamples == 1) {
        chosen = best == across_lanes(best, kLargest) ? chosen : broadcast(kInfinity<T>);
        chosen = across_lanes(chosen, kSmallest);
        labels[row * structure.nodes + node] = Index(chosen[0]);
      }
      store(own, chosen);
    }
  }
  if constexpr (Layout::kSamples > 1) unpack_labels(call, block, beliefs, labels);
}

}  // namespace fcl::FCL_TARGET::crf
