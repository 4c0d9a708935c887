#include "crf/order.h"

#include <algorithm>
#include <vector>

#include "crf/tree.h"

namespace fcl::tree_crf {

struct Order::Vertex {
  Index parent;
  Index children;
  Index heard;  // The children that have been listed.
};

Order::Order(const Structure& structure, Index samples, Workspace& workspace)
    : steps(allocate<Step>(workspace, samples * structure.nodes + 1)),
      positions(allocate<Index>(workspace, samples * (structure.nodes + 1)) + 1),
      structure_(structure),
      vertices_(allocate<Vertex>(workspace, samples * (structure.nodes + 1)) + 1) {}

// Counts each node's children, and adds steps for the nodes that have none.
template <class SampleTree>
bool Order::list_leaves(const SampleTree tree, Index row, Index* listed, Index* present) {
  const Index nodes = structure_.nodes;
  Vertex* const vertices = vertices_ + row * (nodes + 1);
  vertices[-1] = {-1, 1, 0};
  positions[row * (nodes + 1) - 1] = -1;
  // An absent node counts one child, which keeps it from being listed.
  for (Index node = 0; node < tree.length; ++node) vertices[node] = {-1, !tree.has(node), 0};
  bool in_range = true;
  Index count = 0, leaves = *listed;
  for (Index node = 0; node < tree.length; ++node) {
    if (!tree.has(node)) continue;
    in_range &= tree.parents[node] >= -1 && tree.parents[node] < nodes;
    ++vertices[vertices[node].parent = tree.parent_of(node)].children;
    ++count;
  }
  for (Index node = 0; node < tree.length; ++node) {
    steps[leaves].node = node;
    steps[leaves].row = std::int32_t(row);
    leaves += vertices[node].children == 0;
  }
  *listed = leaves;
  *present += count;
  return in_range;
}

// Kahn's algorithm on the samples' trees as one forest, so that a wave spans them all. A shared
// tree keeps its absent nodes, since they differ from row to row. Nothing branches on the tree's
// shape: a step is always written to the end of the list, and counts only if it is ready.
Index Order::find(Index first_sample, Index samples) {
  Index leaves = 0, present = 0;
  for (Index row = 0; row < samples; ++row) {
    const auto list = [&](const auto tree) { return list_leaves(tree, row, &leaves, &present); };
    const bool in_range = structure_.own_trees
                              ? with_tree(structure_, first_sample + row, list)
                              : list(Tree<false>{structure_.parents, nullptr, structure_.nodes});
    if (!in_range) return -1;
  }
  Index listed = leaves;
  const Index stride = structure_.nodes + 1;
  for (Index position = 0, wave = 0; position < listed; ++wave) {
    for (const Index end = listed; position < end; ++position) {
      Step& step = steps[position];
      Vertex* vertices = vertices_ + step.row * stride;
      const Index parent = vertices[step.node].parent, heard = ++vertices[parent].heard;
      step.parent = parent;
      step.wave = wave;
      step.first_child = heard == 1;
      step.recentres = heard % kChildrenPerRecentring == 0;
      steps[listed].node = parent;
      steps[listed].row = step.row;
      listed += heard == vertices[parent].children;
    }
  }
  if (listed != present) return -1;
  link_steps(present);
  return present;
}

void Order::link_steps(Index count) {
  const Index stride = structure_.nodes + 1;
  for (Index position = count - 1; position >= 0; --position) {
    Step& step = steps[position];
    Index* of_nodes = positions + step.row * stride;
    of_nodes[step.node] = position;
    step.above = of_nodes[step.parent];
  }
}

// A subtree is small if it is at most a quarter of a job's share, so that the loads can be
// balanced. The edges above the small subtrees stay in the trunk, so that no two jobs write to one
// node.
const Index* Order::split_by_subtree(Index jobs, Workspace& workspace) {
  const Index nodes = structure_.nodes, trunk = jobs;
  std::vector<Index> sizes(nodes, 1), owners(nodes), loads(jobs + 1);
  for (const Step* step = steps; step != steps + nodes; ++step) {
    if (step->parent >= 0) sizes[step->parent] += sizes[step->node];
  }
  const auto is_small = [&](Index node) { return node >= 0 && sizes[node] * 4 * jobs <= nodes; };
  for (const Step* step = steps + nodes; step != steps;) {
    if (is_small((--step)->parent)) {
      owners[step->node] = owners[step->parent];
      continue;
    }
    ++loads[trunk];
    if (is_small(step->node)) {
      owners[step->node] = std::min_element(loads.begin(), loads.end() - 1) - loads.begin();
      loads[owners[step->node]] += sizes[step->node] - 1;
    }
  }
  if (2 * loads[trunk] > nodes) return nullptr;

  Index* cuts = allocate<Index>(workspace, jobs + 1);
  cuts[0] = 0;
  for (Index job = 0; job < jobs; ++job) cuts[job + 1] = cuts[job] + loads[job];
  // A counting sort by job, which keeps the order within each.
  std::vector<Index> next(cuts, cuts + jobs + 1);
  for (const Step& step : std::vector<Step>(steps, steps + nodes)) {
    steps[next[is_small(step.parent) ? owners[step.parent] : trunk]++] = step;
  }
  link_steps(nodes);
  return cuts;
}

}  // namespace fcl::tree_crf
