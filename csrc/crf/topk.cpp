#include "crf/topk.h"

#include <limits>
#include <tuple>
#include <vector>

#include "crf/gold.h"
#include "crf/loops.h"
#include "crf/tree.h"

namespace fcl::tree_crf {
namespace {

// One job's search, with room for one sample at a time.
template <class T>
class alignas(64) Search {
 public:
  Search(const Call<T>& call, const T* beliefs, Index k)
      : call_(call),
        nodes_(call.structure.nodes),
        size_(call.structure.label_count),
        k_(k),
        beliefs_(beliefs),
        order_(call.structure, 1, call.workspace),
        zeros_(allocate_filled(call.workspace, size_, T(0))),
        visits_(allocate<Visit>(call.workspace, nodes_)),
        regrets_(allocate<T>(call.workspace, k * nodes_)),
        totals_(allocate<double>(call.workspace, k)),
        heap_(allocate<Candidate>(call.workspace, 2 * k + 1)) {}

  // Fills as many of the sample's scores and labellings as are feasible.
  void run(Index sample, T* scores, Index* labels) {
    list_visits(sample);
    labels_ = labels;
    candidates_ = 0;
    for (Index position = 0; position < count_; ++position) choose_best(0, position);
    const double best = score_of_labels(call_, sample, labels);
    totals_[0] = 0;
    scores[0] = T(best);
    for (Index rank = 1, last = -1; rank < k_ && !call_.interrupts.pending(); ++rank) {
      offer_next_position(rank - 1, last + 1, -kInfinity, -1);
      if (candidates_ == 0) return;
      std::pop_heap(heap_, heap_ + candidates_);
      const Candidate chosen = heap_[--candidates_];
      deviate(rank, chosen);
      scores[rank] = T(best - chosen.regret);
      last = chosen.position;
      offer_next_label(chosen.source, chosen.position, chosen.label, -1);
      if (chosen.first_position >= 0) {
        offer_next_position(chosen.source, chosen.first_position,
                            regrets_[chosen.source * nodes_ + chosen.position], chosen.position);
      }
    }
  }

 private:
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  struct Visit {
    Index node, parent;
    const T *beliefs, *table;
  };

  // The labelling of rank `source`, but with `label` at `position` and the best labels after it.
  struct Candidate {
    double regret;
    Index source, position, label;
    // If `label` is the node's second best: where the source's deviations may begin. Otherwise -1.
    Index first_position;

    bool operator<(const Candidate& other) const {  // The heap puts the largest first.
      return std::tie(other.regret, other.source, position, other.label) <
             std::tie(regret, source, other.position, label);
    }
  };

  // The present nodes, with parents before their children.
  void list_visits(Index sample) {
    const Structure& structure = call_.structure;
    const Step* steps = structure.own_trees ? order_.steps : call_.plan.steps;
    count_ = 0;
    const Index listed = structure.own_trees ? order_.find(sample, 1) : nodes_;
    with_tree(structure, sample, [&](const auto tree) {
      for (Index left = listed; left > 0; --left) {
        const Index node = steps[left - 1].node;
        if (node >= tree.length || !tree.has(node)) continue;
        visits_[count_++] = {
            node, tree.parent_of(node), beliefs_ + (sample * nodes_ + node) * size_,
            call_.scores.transitions + table_index(structure, sample, node) * size_ * size_};
      }
    });
  }

  // A label's score is its entry in this row plus its belief.
  const T* table_row(Index rank, const Visit& visit) const {
    return visit.parent < 0 ? zeros_ : visit.table + labels_[rank * nodes_ + visit.parent] * size_;
  }

  // Also notes the regret of the second best label.
  void choose_best(Index rank, Index position) const {
    const Visit& visit = visits_[position];
    const T* row = table_row(rank, visit);
    T best = -kInfinity, second = -kInfinity;
    Index chosen = 0;
    for (Index label = 0; label < size_; ++label) {
      const T score = row[label] + visit.beliefs[label];
      chosen += (label - chosen) & -Index(score > best);  // A branch would be hard to predict.
      second = std::max(second, std::min(best, score));
      best = std::max(best, score);
    }
    labels_[rank * nodes_ + visit.node] = chosen;
    regrets_[rank * nodes_ + position] = best - second;
  }

  // A node whose parent keeps its label needs no new search.
  void deviate(Index rank, const Candidate& chosen) const {
    Index* labels = labels_ + rank * nodes_;
    const Index* before = labels_ + chosen.source * nodes_;
    std::copy_n(before, nodes_, labels);
    std::copy_n(regrets_ + chosen.source * nodes_, count_, regrets_ + rank * nodes_);
    labels[visits_[chosen.position].node] = chosen.label;
    totals_[rank] = chosen.regret;
    for (Index position = chosen.position + 1; position < count_; ++position) {
      const Index parent = visits_[position].parent;
      if (parent >= 0 && labels[parent] != before[parent]) choose_best(rank, position);
    }
  }

  // Offers the second best label at the position, from `first` on, that comes next after
  // (`taken_regret`, `taken`) in the order of regrets.
  void offer_next_position(Index source, Index first, T taken_regret, Index taken) {
    const T* regrets = regrets_ + source * nodes_;
    T least = kInfinity;
    Index found = -1;
    for (Index position = first; position < count_; ++position) {
      const T regret = regrets[position];
      if (regret < least && std::tie(regret, position) > std::tie(taken_regret, taken)) {
        least = regret;
        found = position;
      }
    }
    if (found < 0) return;
    offer_next_label(source, found, labels_[source * nodes_ + visits_[found].node], first);
  }

  // Offers the label that comes next after `taken`: by falling score, and then by rising label.
  void offer_next_label(Index source, Index position, Index taken, Index first_position) {
    const Visit& visit = visits_[position];
    const T* row = table_row(source, visit);
    const auto score_of = [&](Index label) -> T { return row[label] + visit.beliefs[label]; };
    const T limit = score_of(taken);
    T next = -kInfinity;
    Index found = -1;
    for (Index label = 0; label < size_; ++label) {
      const T score = score_of(label);
      if (score > next && (score < limit || (score == limit && label > taken))) {
        next = score;
        found = label;
      }
    }
    if (found < 0) return;
    const T regret = score_of(labels_[source * nodes_ + visit.node]) - next;
    heap_[candidates_++] = {totals_[source] + regret, source, position, found, first_position};
    std::push_heap(heap_, heap_ + candidates_);
  }

  const Call<T>& call_;
  const Index nodes_, size_, k_;
  const T* const beliefs_;
  Order order_;
  const T* const zeros_;
  Visit* const visits_;
  T* const regrets_;      // (k, positions): of the second best label, after the last deviation.
  double* const totals_;  // (k): each labelling's regret.
  Candidate* const heap_;
  Index* labels_ = nullptr;
  Index count_ = 0, candidates_ = 0;
};

}  // namespace

template <class T>
void find_topk(const Call<T>& call, const double* totals, const T* beliefs, Index k, T* scores,
               Index* labels) {
  const Index batch = call.structure.batch, size = k * call.structure.nodes;
  const Index jobs = std::min(call.plan.jobs, batch);
  std::vector<Search<T>> searches;
  for (Index job = 0; job < jobs; ++job) searches.emplace_back(call, beliefs, k);
  for_each_sample(batch, jobs, [&](Index sample, Index job) {
    const double unfilled = __builtin_isnan(totals[sample]) ? totals[sample] : -__builtin_inf();
    std::fill_n(scores + sample * k, k, T(unfilled));
    std::fill_n(labels + sample * size, size, -1);
    if (__builtin_isfinite(totals[sample]) && !call.interrupts.pending()) {
      searches[job].run(sample, scores + sample * k, labels + sample * size);
    }
  });
}

template void find_topk(const Call<float>&, const double*, const float*, Index, float*, Index*);
template void find_topk(const Call<double>&, const double*, const double*, Index, double*, Index*);

}  // namespace fcl::tree_crf
