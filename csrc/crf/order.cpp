#include "crf/order.h"

#include <algorithm>
#include <vector>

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

// Counts each node's children, and starts the steps with the nodes that have none.
template <bool Masked>
bool Order::list_leaves(Index first_sample, Index samples, Index* listed, Index* present) {
  const Index nodes = structure_.nodes;
  Index leaves = 0, absent = 0;
  for (Index sample = 0; sample < samples; ++sample) {
    const Index* parents = structure_.parents + (first_sample + sample) * nodes;
    const std::uint8_t* mask = Masked ? structure_.mask + (first_sample + sample) * nodes : nullptr;
    Vertex* vertices = vertices_ + sample * (nodes + 1);
    Index length = nodes;
    while (Masked && length > 0 && !mask[length - 1]) --length;
    absent += nodes - length;
    vertices[-1] = {-1, 1, 0};
    positions[sample * (nodes + 1) - 1] = -1;
    for (Index node = 0; node < length; ++node) vertices[node] = {-1, 0, 0};
    for (Index node = 0; node < length; ++node) {
      if (Masked && !mask[node]) {
        vertices[node].children = 1;  // Which keeps it from being listed.
        ++absent;
        continue;
      }
      Index parent = parents[node];
      if (parent < -1 || parent >= nodes) return false;
      if (Masked && parent >= 0 && (parent >= length || !mask[parent])) parent = -1;
      vertices[node].parent = parent;
      ++vertices[parent].children;
    }
    for (Index node = 0; node < length; ++node) {
      steps[leaves].node = node;
      steps[leaves].row = std::int32_t(sample);
      leaves += vertices[node].children == 0;
    }
  }
  *listed = leaves;
  *present = samples * nodes - absent;
  return true;
}

// Kahn's algorithm on the samples' trees as one forest, so that a wave spans them all. A shared
// tree keeps its absent nodes, since they differ from row to row. Nothing branches on the tree's
// shape: a step is always written to the end of the list, and counts only if it is ready.
Index Order::find(Index first_sample, Index samples) {
  Index listed, present;
  const bool in_range = structure_.own_trees && structure_.mask
                            ? list_leaves<true>(first_sample, samples, &listed, &present)
                            : list_leaves<false>(first_sample, samples, &listed, &present);
  if (!in_range) return -1;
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

  const auto job_of = [&](const Step& step) {
    return is_small(step.parent) ? owners[step.parent] : trunk;
  };
  std::stable_sort(steps, steps + nodes,
                   [&](const Step& a, const Step& b) { return job_of(a) < job_of(b); });
  link_steps(nodes);
  Index* cuts = allocate<Index>(workspace, jobs + 1);
  cuts[0] = 0;
  for (Index job = 0; job < jobs; ++job) cuts[job + 1] = cuts[job] + loads[job];
  return cuts;
}

}  // namespace fcl::tree_crf
