// What the binding hands to the tree-CRF kernels. All arrays are dense.
#pragma once

#include "runtime/workspace.h"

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
// for a vector's worth of samples with a vector per label. A step visits a node in all the rows of
// a block, or where samples have their own trees, in one. Children come before their parents.
struct Step {
  Index node, parent;
  Index above;       // The position of the parent's step. Like `parent`, it is -1 for a root.
  Index wave;        // 0 for leaves. No step of a wave waits for another, so they can go together.
  std::int32_t row;  // The first that it visits, counted within the block.
  bool first_child;  // Is it the first that the upward pass sends to its parent?
  bool recentres;    // Every few children do, or their messages would add up far from zero.
};

// Each job takes an equal run of blocks of rows. If there are `cuts`, all rows form one block, and
// job j takes the subtrees at positions cuts[j] to cuts[j + 1]. The trunk comes after the last.
struct Plan {
  bool samples_in_lanes;
  Index rows, row_size, block_rows, block_count, jobs;
  const Step* steps;       // Null if samples have their own trees, which the jobs put in order.
  const Index* positions;  // Of each node's step.
  const Index* cuts;
};

template <class T>
struct Call {
  Structure structure;
  Scores<const T> scores;
  Plan plan;
  Workspace& workspace;
};

// What a call leaves for its backward pass. A plane has nodes x rows x row_size values.
template <class T>
struct Saved {
  T* planes;     // Null if nothing is kept.
  T* values;     // One per sample.
  T* is_binary;  // Did the shortcut for two labels fill the planes?
};
constexpr Index kValuePlanes = 2, kMarginalPlanes = 3;

// Each returns false if a tree or a label is not valid.
template <class T>
struct Kernels {
  Index lanes;
  bool (*forward)(const Call<T>&, T* values, Saved<T>);
  bool (*backward)(const Call<T>&, Saved<const T>, const T* grad_values, Scores<T> gradients);
  bool (*marginals)(const Call<T>&, T* marginals, Saved<T>);
  bool (*marginals_backward)(const Call<T>&, Saved<const T>, const T* grad_marginals,
                             Scores<T> gradients);
  bool (*decode)(const Call<T>&, Index* labels);
};

}  // namespace fcl::tree_crf
