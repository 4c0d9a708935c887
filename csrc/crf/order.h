// Checks trees and puts their nodes in order.
#pragma once

#include "crf/problem.h"

namespace fcl::tree_crf {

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

  template <bool Masked>
  bool list_leaves(Index first_sample, Index samples, Index* listed, Index* present);
  void link_steps(Index count);

  const Structure& structure_;
  Vertex* const vertices_;  // Laid out like `positions`, so that roots have a parent to write to.
};

}  // namespace fcl::tree_crf
