// What the binding hands to the tree-CRF kernels. All arrays are dense.
#pragma once

#include "common/workspace.h"

namespace fcl::tree_crf {

constexpr Index kUnknownLabel = -100;

enum class Tables { kShared, kPerEdge, kPerSample };

// Everything but the scores. Absent arrays are null.
struct Structure {
  Index batch, nodes, label_count;
  Tables tables;
  bool own_trees;  // Has each sample a tree of its own?
  bool start_per_node;
  const Index* parents;      // ([batch,] nodes)
  const std::uint8_t* mask;  // (batch, nodes)
  const Index* num_labels;   // (nodes)
  const Index* labels;       // (batch, nodes)
};

// The scores, or their gradients.
template <class T>
struct Scores {
  T* emissions;    // (batch, nodes, labels)
  T* transitions;  // ([[batch,] nodes,] labels, labels)
  T* start;        // ([nodes,] labels)
};

// A row holds one node's scores in whole vectors: for one sample with the labels in the lanes, or
// for a vector's worth of samples with a vector per label. A step visits a node in some rows.
struct Step {
  Index sample;  // The one row to visit, where samples have their own trees.
  Index node, parent;
  bool leaf;
  bool first_child;  // Is it the first that the upward pass sends to its parent?
  bool starts_wave;  // No step of a wave is the parent of another, so they can share a product.
};

// Steps with children before parents, and the rows that they apply to.
struct Block {
  Index first_row, end_row;
  const Step* begin;
  const Step* end;
};

// Each job takes an equal run of the blocks. Blocks either have their own rows, or (`by_subtree`)
// their own subtrees, and then the trunk joins these.
struct Plan {
  bool samples_in_lanes;
  bool by_subtree;
  Index rows, row_size, block_rows;
  Index jobs, block_count;
  const Block* blocks;
  Block trunk;
};

template <class T>
struct Call {
  Structure structure;
  Scores<const T> scores;
  Plan plan;
  Workspace& workspace;
};

// `saved` holds two planes of nodes x rows x row_size, a value per sample and a flag. `forward` and
// `backward` return false if a label is out of range.
template <class T>
struct Kernels {
  Index lanes;
  bool (*forward)(const Call<T>&, T* values, T* saved_or_null);
  bool (*backward)(const Call<T>&, const T* saved, const T* grad_values, Scores<T> gradients);
  void (*marginals)(const Call<T>&, T* marginals);
  void (*marginals_backward)(const Call<T>&, const T* grad_marginals, Scores<T> gradients);
  void (*decode)(const Call<T>&, Index* labels);
};

}  // namespace fcl::tree_crf
