#include "crf/simplify.h"

#include <algorithm>
#include <limits>

#include "crf/loops.h"
#include "crf/tree.h"

namespace fcl::tree_crf {
namespace {

// Does an absent node lie between two present ones, in any sample?
bool has_holes(const Structure& structure) {
  for (Index sample = 0; structure.mask && sample < structure.batch; ++sample) {
    const std::uint8_t* mask = structure.mask + sample * structure.nodes;
    Index beginnings = mask[0] != 0;
    for (Index node = 1; node < structure.nodes; ++node) {
      beginnings += (mask[node] != 0) & (mask[node - 1] == 0);
    }
    if (beginnings > 1) return true;
  }
  return false;
}

// Chains that are only padded share one tree, which lets a vector hold several of them.
void link_chains(Structure& structure, Workspace& workspace) {
  const Index nodes = structure.nodes;
  const bool reverse = structure.reverse, own_trees = structure.own_trees = has_holes(structure);
  const Index trees = own_trees ? structure.batch : 1;
  Index* parents = allocate<Index>(workspace, trees * nodes);
  structure.parents = parents;
  for (Index tree = 0; tree < trees; ++tree, parents += nodes) {
    for (Index depth = 0, previous = -1; depth < nodes; ++depth) {
      const Index node = reverse ? nodes - 1 - depth : depth;
      parents[node] = previous;
      if (!own_trees || structure.mask[tree * nodes + node]) previous = node;
    }
  }
}

// A mask would cut such a tree, whereas a chain bridges its holes.
bool forms_chain(const Structure& structure) {
  if (structure.own_trees || structure.mask) return false;
  Index differences = 0;
  for (Index node = 0; node < structure.nodes; ++node) {
    differences |= structure.parents[node] ^ (node - 1);
  }
  return differences == 0;
}

// The type of a root or of an absent node may be anything, so those become 0.
bool clean_edge_types(Structure& structure, Workspace& workspace) {
  const Index nodes = structure.nodes, rows = structure.own_types ? structure.batch : 1;
  const Index* given = structure.edge_types;
  Index* types = allocate<Index>(workspace, rows * nodes);
  const auto is_bad = [&](Index type) { return type < 0 || type >= structure.table_count; };
  std::replace_copy_if(given, given + rows * nodes, types, is_bad, 0);
  structure.edge_types = types;
  bool valid = true;
  if (std::equal(given, given + rows * nodes, types)) return valid;
  for (Index sample = 0; sample < structure.batch; ++sample) {
    const Index* own = given + (structure.own_types ? sample * nodes : 0);
    for_each_node(structure, sample,
                  [&](Index node, Index parent) { valid &= parent < 0 || !is_bad(own[node]); });
  }
  return valid;
}

// Calls body(scores, allowed, size, repeats) on each score that has constraints. `allowed` has
// `size` entries, and applies `repeats` times over.
template <class T, class Value, class Body>
void for_each_constrained(const Problem<T>& problem, Scores<Value>& scores, const Body& body) {
  const Structure& structure = problem.structure;
  const auto [pairs, start, end] = problem.allowed;
  const Index size = structure.label_count, starts = structure.start_per_node ? structure.nodes : 1;
  if (pairs && scores.transitions)
    body(scores.transitions, pairs, size * size, structure.table_count);
  if (start && scores.start) body(scores.start, start, size, starts);
  if (end && scores.end) body(scores.end, end, size, 1);
}

}  // namespace

template <class T>
bool simplify(Problem<T>& problem, Workspace& workspace) {
  Structure& structure = problem.structure;
  if (structure.parents) {
    structure.is_chain = forms_chain(structure);
  } else {
    structure.is_chain = true;
    link_chains(structure, workspace);
  }
  for_each_constrained(
      problem, problem.scores,
      [&](const T*& scores, const std::uint8_t* allowed, Index size, Index repeats) {
        T* copy = allocate<T>(workspace, repeats * size);
        copy_where(allowed, size, repeats, scores, -std::numeric_limits<T>::infinity(), copy);
        scores = copy;
      });
  const auto in_range = [&](Index count) { return count >= 1 && count <= structure.label_count; };
  const Index* counts = structure.num_labels;
  return (!counts || std::all_of(counts, counts + structure.nodes, in_range)) &&
         (!structure.edge_types || clean_edge_types(structure, workspace));
}

template <class T>
void clear_forbidden(const Problem<T>& problem, Scores<T> gradients) {
  for_each_constrained(problem, gradients,
                       [](T* gradient, const std::uint8_t* allowed, Index size, Index repeats) {
                         copy_where(allowed, size, repeats, gradient, T(0), gradient);
                       });
}

template bool simplify(Problem<float>&, Workspace&);
template bool simplify(Problem<double>&, Workspace&);
template void clear_forbidden(const Problem<float>&, Scores<float>);
template void clear_forbidden(const Problem<double>&, Scores<double>);

}  // namespace fcl::tree_crf
