// Checks trees and puts their nodes in order.
#pragma once

#include "crf/problem.h"
#include "runtime/workspace.h"

namespace fcl::tree_crf {

// A node adds up its children's messages, and is shifted back to zero after this many. Eight
// exponents below 2^21 add up exactly in a float.
constexpr std::uint64_t kChildrenPerRecentring = 8;

// A visit to a node: in all the rows of a block, or where samples have their own trees, in one.
// Children come before their parents.
struct Step {
  Index node, parent;
  Index above;       // The position of the parent's step. Like `parent`, it is -1 for a root.
  Index wave;        // 0 for leaves. No step of a wave waits for another, so they can go together.
  std::int32_t row;  // The first that it visits, counted within the block.
  bool first_child;  // Is its message the first to reach its parent?
  bool recentres;    // Is the parent shifted back to zero after its message?
};

// Room for the steps of up to `samples` trees at a time. Nothing is inline, since kernels use it.
class Order {
 public:
  Order(const Structure& structure, Index samples, Workspace& workspace);

  // Returns the count of steps, or -1 if a parent is out of range or the parents form a cycle.
  Index find(Index first_sample, Index samples);

  // For one tree that is in order. Deals its small subtrees out to the jobs, and returns the cuts
  // between them. Changes nothing and returns null if the trunk would be most of the tree.
  const Index* split_by_subtree(Index jobs, Workspace& workspace);

  Step* const steps;
  Index* const positions;  // By sample and node, with -1 ahead of each sample's nodes.

 private:
  struct Vertex;

  template <class SampleTree>
  bool list_leaves(SampleTree tree, Index row, Index* listed, Index* present);
  void link_steps(Index count);

  const Structure& structure_;
  Vertex* const vertices_;  // Laid out like `positions`, so that roots have a parent to write to.
};

}  // namespace fcl::tree_crf
