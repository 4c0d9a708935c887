#include "crf/gold.h"

#include <limits>
#include <numeric>

#include "crf/dead_labels.h"
#include "crf/loops.h"
#include "crf/tree.h"
#include "crf/unknown.h"

namespace fcl::tree_crf {
namespace {

void read_sets(const Structure& structure, const std::uint8_t* sets, Index* labels) {
  for (Index node = 0; node < structure.nodes; ++node, sets += structure.label_count) {
    std::uint32_t members = 0, sum = 0;
    for (std::uint32_t label = 0; label < count_of_labels(structure, node); ++label) {
      members += sets[label] != 0;
      sum += sets[label] ? label : 0;
    }
    labels[node] = members == 1 ? Index(sum) : kUnknownLabel;
  }
}

// Is each of these labels one that every node may take? This is the usual case.
bool are_all_known(const Structure& structure, const Index* labels, Index count) {
  const std::uint64_t last = structure.label_count - 1;
  std::uint64_t signs = 0;  // Set by a label outside [0, last]. SSE cannot compare 64-bit integers.
  for (Index at = 0; at < count; ++at) signs |= labels[at] | (last - labels[at]);
  return !(signs >> 63) && !structure.num_labels;
}

// Returns -1 if a label is out of range.
Index count_unknown(const Structure& structure, Index sample, const Index* labels) {
  using Word = std::uint64_t;
  const Index length = with_tree(structure, sample, [](const auto tree) { return tree.length; });
  if (are_all_known(structure, labels, length)) return 0;
  Index unknown = 0, outside = 0;
  for_each_node(structure, sample, [&](Index node, Index) {
    unknown += labels[node] == kUnknownLabel;
    outside += Word(labels[node]) >= Word(count_of_labels(structure, node));
  });
  return outside == unknown ? unknown : -1;
}

// Calls each function with the offset of a score that involves only known labels.
template <class Emission, class Transition, class Start>
inline void for_each_known_score(const Structure& structure, Index sample, const Index* labels,
                                 const Emission& emission, const Transition& transition,
                                 const Start& start) {
  const Index size = structure.label_count, first = sample * structure.nodes;
  const auto visit = [&](auto table_of) {
    for_each_node(structure, sample, [=](Index node, Index parent) {
      const Index label = labels[node];
      if (label < 0) return;
      emission((first + node) * size + label);
      if (parent < 0) return start(node, label);
      if (labels[parent] >= 0) transition((table_of(node) * size + labels[parent]) * size + label);
    });
  };
  if (structure.tables == Tables::kShared) return visit([](Index) { return 0; });
  if (structure.tables == Tables::kPerEdge) return visit([](Index node) { return node; });
  visit([&](Index node) { return table_index(structure, sample, node); });
}

}  // namespace

template <class T>
__attribute__((flatten)) double score_of_labels(const Call<T>& call, Index sample,
                                                const Index* labels) {
  const Structure& structure = call.structure;
  const Scores<const T> scores = call.scores;
  double of_nodes = 0, of_edges = 0;
  for_each_known_score(
      structure, sample, labels, [&](Index at) { of_nodes += scores.emissions[at]; },
      [&](Index at) { of_edges += scores.transitions[at]; },
      [&](Index root, Index label) {
        if (scores.start) of_edges += start_of(structure, scores.start, root)[label];
      });
  const Index leaf = scores.end ? leaf_of_chain(structure, sample) : -1;
  if (leaf >= 0 && labels[leaf] >= 0) of_edges += scores.end[labels[leaf]];
  return of_nodes + of_edges;
}

template <class T>
Gold<T>::Gold(const Call<T>& call, GoldLabels given) : call_(call), given_(given) {
  const Structure& structure = call.structure;
  const Index batch = structure.batch, nodes = structure.nodes;
  if (given.labels && are_all_known(structure, given.labels, batch * nodes)) return;
  Index* from_sets = given.sets ? allocate<Index>(call.workspace, batch * nodes) : nullptr;
  if (from_sets) given_.labels = from_sets;
  Index* unknown = allocate<Index>(call.workspace, batch);
  for_each_sample(batch, call.plan.jobs, [&](Index sample, Index) {
    const Index first = sample * nodes;
    if (from_sets) {
      read_sets(structure, given.sets + first * structure.label_count, from_sets + first);
    }
    unknown[sample] = count_unknown(structure, sample, given_.labels + first);
  });
  const auto [fewest, most] = std::minmax_element(unknown, unknown + batch);
  most_unknown_ = *fewest < 0 ? -1 : *most;
  call.route.unknown_nodes = all_unknown_ = std::accumulate(unknown, unknown + batch, Index(0));
}

// A node of the smaller CRF costs about twice as much as one of the whole, with its set-up.
// And only the whole can be cleared of dead labels.
template <class T>
bool Gold<T>::sums_whole_crf() const {
  return 2 * all_unknown_ > call_.structure.batch * call_.structure.nodes ||
         (all_unknown_ && call_.route.met_huge_score);
}

template <class T>
Call<T> Gold<T>::clamped_call() const {
  constexpr T kForbidden = -std::numeric_limits<T>::infinity();
  const Structure& structure = call_.structure;
  T* emissions = allocate<T>(call_.workspace, emissions_size(structure));
  for_each_sample(
      structure.batch, call_.plan.jobs, [&, size = structure.label_count](Index sample, Index) {
        for (Index at = sample * structure.nodes; at < (sample + 1) * structure.nodes; ++at) {
          const T* scores = call_.scores.emissions + at * size;
          const Index label = given_.labels[at];
          T* row = emissions + at * size;
          if (given_.sets) {
            copy_where(given_.sets + at * size, size, 1, scores, kForbidden, row);
          } else if (label < 0 || label >= size) {  // An absent node's may be anything.
            std::copy_n(scores, size, row);
          } else {
            std::fill_n(row, size, kForbidden);
            row[label] = scores[label];
          }
        }
      });
  Call<T> clamped = call_;
  clamped.scores.emissions = emissions;
  if (call_.route.met_huge_score) clamped.scores.emissions = without_dead_labels(clamped);
  return clamped;
}

template <class T>
void Gold<T>::subtract_from(double* totals) const {
  const Index batch = call_.structure.batch, nodes = call_.structure.nodes;
  const bool clamps = sums_whole_crf();
  const double* of_unknown = clamps ? find_log_partitions(clamped_call())
                             : most_unknown_
                                 ? UnknownLabels<T>(call_, given_, most_unknown_).log_partitions()
                                 : nullptr;
  for_each_sample(batch, call_.plan.jobs, [&](Index sample, Index) {
    const double gold =
        (clamps ? 0 : score_of_labels(call_, sample, given_.labels + sample * nodes)) +
        (of_unknown ? of_unknown[sample] : 0);
    double& total = totals[sample];
    total = __builtin_isinf(total) ? __builtin_inf() : total - gold;
  });
}

template <class T>
void Gold<T>::subtract_gradient(const T* scales, T* of_emissions,
                                TableGradients<T>& of_tables) const {
  const Structure& structure = call_.structure;
  const Index jobs = of_tables.share_by_sample();
  if (sums_whole_crf()) {
    const T* negated = subtract_table_gradients(clamped_call(), scales, of_tables.by_job());
    for (Index at = 0, size = emissions_size(structure); at < size; ++at)
      of_emissions[at] += negated[at];
    return;
  }
  for_each_sample(structure.batch, jobs, [&](Index sample, Index job) __attribute__((flatten)) {
    const T scale = scales[sample];
    const TableGradient<T> of_table = of_tables.by_job()[job];
    for_each_known_score(
        structure, sample, given_.labels + sample * structure.nodes,
        [&](Index at) { of_emissions[at] -= scale; },
        [&](Index at) { add_to(of_table, at, -scale); }, [](Index, Index) {});
  });
  if (most_unknown_) {
    UnknownLabels<T>(call_, given_, most_unknown_)
        .subtract_gradient(scales, of_emissions, of_tables.by_job(), jobs);
  }
}

template double score_of_labels(const Call<float>&, Index, const Index*);
template double score_of_labels(const Call<double>&, Index, const Index*);
template class Gold<float>;
template class Gold<double>;

}  // namespace fcl::tree_crf
