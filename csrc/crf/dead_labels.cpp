#include "crf/dead_labels.h"

#include <vector>

#include "crf/loops.h"
#include "crf/tree.h"

namespace fcl::tree_crf {
namespace {

constexpr double kInfinity = __builtin_inf();
// A label that loses this much has a probability of exactly 0, even summed over all labellings.
// The second term is far above the rounding of a total in double precision.
constexpr double kDeadRegret = 1e5, kDeadShare = 1e-12;

template <class T>
bool has_huge(const T* scores, Index count) {
  return scores && std::any_of(scores, scores + count, is_huge);
}

struct Link {
  Index node, parent;
};

// `links` has children before their parents. Nothing is shifted, so a labelling with moderate
// scores is summed exactly, whatever the others have.
template <class T>
void forbid_dead_labels(const Call<T>& call, Index sample, const std::vector<Link>& links,
                        T* emissions) {
  const Structure& structure = call.structure;
  const Index size = structure.label_count;
  const auto table_of = [&](Index node) {
    return call.scores.transitions + table_index(structure, sample, node) * size * size;
  };
  std::vector<double> beliefs(emissions, emissions + structure.nodes * size),
      messages(beliefs.size());
  const Index leaf = call.scores.end ? leaf_of_chain(structure, sample) : -1;
  for (const auto [node, parent] : links) {
    double* own = &beliefs[node * size];
    for (Index label = 0; label < size; ++label) {
      if (parent < 0 && call.scores.start)
        own[label] += start_of(structure, call.scores.start, node)[label];
      if (node == leaf) own[label] += call.scores.end[label];
    }
    std::fill(own + count_of_labels(structure, node), own + size, -kInfinity);
    for (Index above = 0; parent >= 0 && above < size; ++above) {
      const T* row = table_of(node) + above * size;
      double best = -kInfinity;
      for (Index label = 0; label < size; ++label) best = std::max(best, row[label] + own[label]);
      beliefs[parent * size + above] += messages[node * size + above] = best;
    }
  }

  // A label's regret is what the best labelling with it loses to the best of all.
  std::vector<double> regrets(beliefs.size(), kInfinity), limits(structure.nodes);
  for (auto link = links.rbegin(); link != links.rend(); ++link) {
    const auto [node, parent] = *link;
    const double* own = &beliefs[node * size];
    double* regret = &regrets[node * size];
    const double top = *std::max_element(own, own + size);
    limits[node] = parent < 0 ? kDeadRegret + kDeadShare * __builtin_fabs(top) : limits[parent];
    for (Index label = 0; parent < 0 && label < size; ++label) regret[label] = top - own[label];
    for (Index above = 0; parent >= 0 && above < size; ++above) {
      const T* row = table_of(node) + above * size;
      const double before = regrets[parent * size + above], best = messages[node * size + above];
      for (Index label = 0; before <= limits[node] && label < size; ++label) {
        regret[label] = std::min(regret[label], before + (best - (row[label] + own[label])));
      }
    }
    for (Index label = 0; label < size; ++label) {
      T& score = emissions[node * size + label];
      if (is_huge(score) && regret[label] > limits[node]) score = T(-kInfinity);
    }
  }
}

}  // namespace

template <class T>
bool has_huge_boundary_score(const Call<T>& call) {
  const Structure& structure = call.structure;
  const Index size = structure.label_count;
  return has_huge(call.scores.start, structure.start_per_node ? structure.nodes * size : size) ||
         has_huge(call.scores.end, size);
}

template <class T>
bool has_huge_transition(const Call<T>& call) {
  return has_huge(call.scores.transitions, call.structure.table_count * table_size(call.structure));
}

template <class T>
const T* without_dead_labels(const Call<T>& call) {
  const Structure& structure = call.structure;
  const Index length = structure.nodes * structure.label_count;
  T* emissions = allocate<T>(call.workspace, emissions_size(structure));
  std::copy_n(call.scores.emissions, emissions_size(structure), emissions);
  Order order(structure, 1, call.workspace);
  for (Index sample = 0; sample < structure.batch; ++sample) {
    T* own = emissions + sample * length;
    if (!has_huge(own, length)) continue;
    call.interrupts.throw_if_pending();
    const Index count = order.find(sample, 1);
    std::vector<Link> links;
    with_tree(structure, sample, [&](const auto tree) {
      for (Index position = 0; position < count; ++position) {
        const Index node = order.steps[position].node;
        if (node < tree.length && tree.has(node)) links.push_back({node, tree.parent_of(node)});
      }
    });
    forbid_dead_labels(call, sample, links, own);
  }
  return emissions;
}

template bool has_huge_boundary_score(const Call<float>&);
template bool has_huge_boundary_score(const Call<double>&);
template bool has_huge_transition(const Call<float>&);
template bool has_huge_transition(const Call<double>&);
template const float* without_dead_labels(const Call<float>&);
template const double* without_dead_labels(const Call<double>&);

}  // namespace fcl::tree_crf
