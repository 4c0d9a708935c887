// The score of a sample's given labels, and its gradient.
#pragma once

#include "crf/gradients.h"
#include "crf/jobs.h"

namespace fcl::FCL_TARGET::crf {

// Ordered, so that a batch is described by the largest among its samples.
enum class Labels : std::uint8_t { kKnown, kSomeUnknown, kOutOfRange };

// One sample's labels, tree and mask. Without a mask, the loops have few instructions left.
template <bool Masked>
class Gold {
 public:
  Gold(const Structure& structure, Index sample)
      : structure_(structure),
        sample_(sample),
        labels_(structure.labels + sample * structure.nodes),
        parents_(structure.parents + (structure.own_trees ? sample * structure.nodes : 0)),
        mask_(Masked ? structure.mask + sample * structure.nodes : nullptr) {}

  Labels inspect() const {
    const Index nodes = structure_.nodes, size = structure_.label_count;
    const Index* counts = structure_.num_labels;
    const auto outside = [&](Index node, Index count) FCL_LAMBDA {
      using Word = std::uint64_t;
      const Word label = labels_[node];  // Sign bits, because SSE cannot compare 64-bit integers.
      return Word(present(node)) & (label | (Word(count - 1) - label)) >> 63;
    };
    std::uint64_t unusual = 0;
    if (counts) {
      for (Index node = 0; node < nodes; ++node) unusual |= outside(node, counts[node]);
    } else {
      for (Index node = 0; node < nodes; ++node) unusual |= outside(node, size);
    }
    if (!unusual) return Labels::kKnown;
    for (Index node = 0; node < nodes; ++node) {
      if (outside(node, counts ? counts[node] : size) && labels_[node] != kUnknownLabel) {
        return Labels::kOutOfRange;
      }
    }
    return Labels::kSomeUnknown;
  }

  // The rest is for known labels.
  template <class T>
  double score(const Scores<const T> scores) const {
    double of_nodes = 0, of_edges = 0;
    for_each_score([&](Index at) FCL_LAMBDA { of_nodes += scores.emissions[at]; },
                   [&](Index at) FCL_LAMBDA { of_edges += scores.transitions[at]; },
                   [&](Index at) FCL_LAMBDA { of_edges += scores.start ? scores.start[at] : 0; });
    return of_nodes + of_edges;
  }

  template <class T>
  void add_gradient(T scale, T* of_emissions, const TableGradient<T> of_table) const {
    const auto add = [&](auto* totals) FCL_LAMBDA {
      for_each_score([&](Index at) FCL_LAMBDA { of_emissions[at] += scale; },
                     [&](Index at) FCL_LAMBDA {
                       if (totals) totals[at] += scale;
                     },
                     [](Index) FCL_LAMBDA {});
    };
    of_table.totals ? add(of_table.totals) : add(of_table.in_place);
  }

 private:
  FCL_INLINE bool present(Index node) const { return !Masked || mask_[node]; }

  template <class Emission, class Transition, class Start>
  FCL_INLINE void for_each_score(const Emission& emission, const Transition& transition,
                                 const Start& start) const {
    const Index nodes = structure_.nodes, size = structure_.label_count;
    const Index table_stride = table_offset(structure_, 0, 1);
    Index row = sample_ * nodes * size, table = table_offset(structure_, sample_, 0);
    for (Index node = 0; node < nodes; ++node, row += size, table += table_stride) {
      if (!present(node)) continue;
      const Index label = labels_[node], parent = parents_[node];
      emission(row + label);
      if (__builtin_expect(parent >= 0 && present(parent), true)) {
        transition(table + labels_[parent] * size + label);
      } else {
        start((structure_.start_per_node ? node * size : 0) + label);
      }
    }
  }

  const Structure& structure_;
  const Index sample_;
  const Index* const labels_;
  const Index* const parents_;
  const std::uint8_t* const mask_;
};

// The labels of a batch, if it has any.
class GivenLabels {
 public:
  template <class T>
  explicit GivenLabels(const Call<T>& call)
      : structure_(call.structure),
        states_(structure_.labels ? allocate<Labels>(call.workspace, structure_.batch) : nullptr) {
    if (!states_) return;
    for_each_by_job(structure_.batch, call.plan.jobs, [&](Index sample, Index) {
      with_gold(sample, [&](const auto& gold) { states_[sample] = gold.inspect(); });
    });
  }

  Labels worst(Range samples) const {
    Labels worst = Labels::kKnown;
    for (Index sample = samples.begin; states_ && sample < samples.end; ++sample) {
      worst = max(worst, states_[sample]);
    }
    return worst;
  }

  // Calls body(gold, sample) on the samples whose labels are all known.
  template <class Body>
  void for_each_known(Range samples, const Body& body) const {
    for (Index sample = samples.begin; states_ && sample < samples.end; ++sample) {
      if (states_[sample] != Labels::kKnown) continue;
      with_gold(sample, [&](const auto& gold) { body(gold, sample); });
    }
  }

 private:
  template <class Body>
  FCL_INLINE void with_gold(Index sample, const Body& body) const {
    structure_.mask ? body(Gold<true>(structure_, sample)) : body(Gold<false>(structure_, sample));
  }

  const Structure& structure_;
  Labels* const states_;
};

}  // namespace fcl::FCL_TARGET::crf
