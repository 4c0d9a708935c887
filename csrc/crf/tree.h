// One sample's tree, for the loops over its nodes that are compiled once.
#pragma once

#include <cstring>

#include "crf/problem.h"

namespace fcl::tree_crf {

// All nodes from `length` on are absent. Most masks only pad, and then the loops need not read
// them.
template <bool HasHoles>
struct Tree {
  const Index* parents;
  const std::uint8_t* mask;
  Index length;

  bool has(Index node) const { return !HasHoles || mask[node]; }

  // For a present node. It is -1 for a root, and if the parent is absent or out of range.
  Index parent_of(Index node) const {
    const Index parent = parents[node];
    return std::uint64_t(parent) < std::uint64_t(length) && has(parent) ? parent : -1;
  }
};

// Returns body(tree).
template <class Body>
auto with_tree(const Structure& structure, Index sample, const Body& body) {
  const Index nodes = structure.nodes;
  const Index* parents = structure.parents + (structure.own_trees ? sample * nodes : 0);
  const std::uint8_t* mask = structure.mask ? structure.mask + sample * nodes : nullptr;
  const void* first_absent = mask ? std::memchr(mask, 0, nodes) : nullptr;
  const Index length = first_absent ? static_cast<const std::uint8_t*>(first_absent) - mask : nodes;
  // The rest is all zeros if each byte equals the next.
  if (length == nodes || std::memcmp(mask + length, mask + length + 1, nodes - length - 1) == 0) {
    return body(Tree<false>{parents, mask, length});
  }
  return body(Tree<true>{parents, mask, nodes});
}

// Calls body(node, its parent or -1) on each present node.
template <class Body>
void for_each_node(const Structure& structure, Index sample, const Body& body) {
  with_tree(structure, sample, [&](const auto tree) {
    for (Index node = 0; node < tree.length; ++node) {
      if (tree.has(node)) body(node, tree.parent_of(node));
    }
  });
}

}  // namespace fcl::tree_crf
