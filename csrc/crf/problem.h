// A batch of tree CRFs, as the binding hands it over. All arrays are dense; absent ones are null.
// ops/crf/problem.py gives the meaning of each.
#pragma once

#include "runtime/view.h"

// For the few functions that kernels share with code that is compiled once. An inline function that
// is not inlined could be linked in its AVX-512 form and then run on any machine.
#define FCL_SHARED inline __attribute__((always_inline))

namespace fcl::tree_crf {

constexpr Index kUnknownLabel = -100;

// Which edges have a table of transition scores in common.
enum class Tables { kShared, kPerEdge, kPerSample, kByType };

// Everything but the scores and the gold labels.
struct Structure {
  Index batch, nodes, label_count, table_count;
  Tables tables;
  bool own_trees, own_types;  // Do `parents` and `edge_types` have a batch axis?
  bool start_per_node;
  bool is_chain;  // A node's parent is the present node before it, or after it if `reverse`.
  bool reverse;
  const Index* parents;      // ([batch,] nodes). A chain has none until `simplify` adds them.
  const std::uint8_t* mask;  // (batch, nodes)
  const Index* num_labels;   // (nodes)
  const Index* edge_types;   // ([batch,] nodes)
};

// The scores, or their gradients.
template <class T>
struct Scores {
  T* emissions;    // (batch, nodes, labels)
  T* transitions;  // (table_count, parent's labels, child's labels)
  T* start;        // ([nodes,] labels)
  T* end;          // (labels), only in a chain
};

// Where one of these is false, the score counts as -inf.
struct Constraints {
  const std::uint8_t *pairs, *start, *end;
};

// A loss has its gold labels in one of two forms.
struct GoldLabels {
  const Index* labels;       // (batch, nodes)
  const std::uint8_t* sets;  // (batch, nodes, labels)
};

template <class T>
struct Problem {
  Structure structure;
  Scores<const T> scores;
  Constraints allowed;
  GoldLabels gold;
};

// The table of the edge from a node to its parent.
FCL_SHARED Index table_index(const Structure& structure, Index sample, Index node) {
  if (structure.tables == Tables::kShared) return 0;
  const bool by_sample = structure.tables == Tables::kPerSample || structure.own_types;
  const Index edge = by_sample ? sample * structure.nodes + node : node;
  return structure.edge_types ? structure.edge_types[edge] : edge;
}

FCL_SHARED Index table_size(const Structure& structure) {
  return structure.label_count * structure.label_count;
}

FCL_SHARED Index emissions_size(const Structure& structure) {
  return structure.batch * structure.nodes * structure.label_count;
}

// How many labels a node may take.
FCL_SHARED Index count_of_labels(const Structure& structure, Index node) {
  return structure.num_labels ? structure.num_labels[node] : structure.label_count;
}

FCL_SHARED bool is_present(const Structure& structure, Index sample, Index node) {
  return !structure.mask || structure.mask[sample * structure.nodes + node];
}

// The node of a chain that gets the end scores, or -1 if all are absent.
FCL_SHARED Index leaf_of_chain(const Structure& structure, Index sample) {
  for (Index skipped = 0; skipped < structure.nodes; ++skipped) {
    const Index node = structure.reverse ? skipped : structure.nodes - 1 - skipped;
    if (is_present(structure, sample, node)) return node;
  }
  return -1;
}

template <class T>
FCL_SHARED T* start_of(const Structure& structure, T* start, Index node) {
  return start + (structure.start_per_node ? node * structure.label_count : 0);
}

}  // namespace fcl::tree_crf
