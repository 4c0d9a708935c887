// The score of a sample's given labels, and its gradient.
#pragma once

#include "tree_crf/gradients.h"

namespace fcl::FCL_TARGET::crf {

// Ordered, so that a batch is described by the largest among its samples.
enum class Labels : std::uint8_t { kKnown, kSomeUnknown, kOutOfRange };

inline Labels inspect_labels(const Structure& structure, Index sample) {
  using Word = std::uint64_t;
  const Index nodes = structure.nodes, size = structure.label_count;
  const Index* labels = structure.labels + sample * nodes;
  const std::uint8_t* mask = structure.mask ? structure.mask + sample * nodes : nullptr;
  const Index* counts = structure.num_labels;
  Word unknown = 0, wrong = 0;
  for (Index node = 0; node < nodes; ++node) {
    const Word outside = (Word(labels[node]) >= Word(counts ? counts[node] : size)) &
                         (mask ? mask[node] != 0 : true);
    unknown |= outside;
    wrong |= outside & (labels[node] != kUnknownLabel);
  }
  return wrong ? Labels::kOutOfRange : unknown ? Labels::kSomeUnknown : Labels::kKnown;
}

// For each node of a sample whose labels are known, calls on_edge(emission, transition) or
// on_root(emission, start) with the places of its scores.
template <class OnEdge, class OnRoot>
FCL_INLINE void for_each_gold_score(const Structure& structure, Index sample, const OnEdge& on_edge,
                                    const OnRoot& on_root) {
  const Index nodes = structure.nodes, size = structure.label_count;
  const Index* labels = structure.labels + sample * nodes;
  const Index* parents = structure.parents + (structure.own_trees ? sample * nodes : 0);
  const std::uint8_t* mask = structure.mask ? structure.mask + sample * nodes : nullptr;
  const Index table_stride = table_offset(structure, 0, 1);
  Index emissions = sample * nodes * size, table = table_offset(structure, sample, 0);
  for (Index node = 0; node < nodes; ++node, emissions += size, table += table_stride) {
    if (mask && !mask[node]) continue;
    const Index label = labels[node], parent = parents[node];
    if (parent >= 0 && (!mask || mask[parent])) {
      on_edge(emissions + label, table + labels[parent] * size + label);
    } else {
      on_root(emissions + label, (structure.start_per_node ? node * size : 0) + label);
    }
  }
}

template <class T>
double gold_score(const Call<T>& call, Index sample) {
  const Scores<const T> scores = call.scores;
  double total = 0;
  for_each_gold_score(
      call.structure, sample,
      [&](Index emission, Index transition) FCL_LAMBDA {
        total += double(scores.emissions[emission]) + scores.transitions[transition];
      },
      [&](Index emission, Index start) FCL_LAMBDA {
        total += double(scores.emissions[emission]) + (scores.start ? scores.start[start] : 0);
      });
  return total;
}

template <class T>
void add_gold_gradient(const Structure& structure, Index sample, T scale, T* grad_emissions,
                       const TableGradient<T> grad_table) {
  for_each_gold_score(
      structure, sample,
      [&](Index emission, Index transition) FCL_LAMBDA {
        grad_emissions[emission] += scale;
        grad_table.add(transition, scale);
      },
      [&](Index emission, Index) FCL_LAMBDA { grad_emissions[emission] += scale; });
}

}  // namespace fcl::FCL_TARGET::crf
