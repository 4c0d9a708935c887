#include "crf/gold.h"

#include "crf/samples.h"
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

// Returns -1 if a label is out of range.
Index count_unknown(const Structure structure, Index sample, const Index* labels) {
  using Word = std::uint64_t;
  Word unusual = 0;  // Sign bits, because SSE cannot compare 64-bit integers.
  for (Index node = 0; node < structure.nodes; ++node) {
    const Word label = labels[node], last = count_of_labels(structure, node) - 1;
    unusual |= Word(is_present(structure, sample, node)) & (label | (last - label)) >> 63;
  }
  Index unknown = 0, outside = 0;
  for (Index node = 0; unusual && node < structure.nodes; ++node) {
    const bool present = is_present(structure, sample, node);
    unknown += present & (labels[node] == kUnknownLabel);
    outside += present & (Word(labels[node]) >= Word(count_of_labels(structure, node)));
  }
  return outside == unknown ? unknown : -1;
}

// Calls each function with the offset of a score that involves only known labels.
template <class Emission, class Transition, class Start>
inline void for_each_known_score(const Structure structure, Index sample, const Index* labels,
                                 const Emission& emission, const Transition& transition,
                                 const Start& start) {
  const Index size = structure.label_count;
  for (Index node = 0; node < structure.nodes; ++node) {
    const Index label = labels[node];
    if (label < 0 || !is_present(structure, sample, node)) continue;
    emission((sample * structure.nodes + node) * size + label);
    const Index parent = present_parent(structure, sample, node);
    if (parent < 0) {
      start(node, label);
    } else if (labels[parent] >= 0) {
      transition((table_index(structure, sample, node) * size + labels[parent]) * size + label);
    }
  }
}

}  // namespace

template <class T>
double score_of_labels(const Call<T>& call, Index sample, const Index* labels) {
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
  for (Index sample = 0; sample < batch; ++sample) call.route.unknown_nodes += unknown[sample];
}

template <class T>
void Gold<T>::subtract_from(double* totals) const {
  const Index batch = call_.structure.batch, nodes = call_.structure.nodes;
  const double* of_unknown =
      most_unknown_ ? UnknownLabels<T>(call_, given_, most_unknown_).log_partitions() : nullptr;
  for_each_sample(batch, call_.plan.jobs, [&](Index sample, Index) {
    const double gold = score_of_labels(call_, sample, given_.labels + sample * nodes) +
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
  for_each_sample(structure.batch, jobs, [&](Index sample, Index job) {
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
