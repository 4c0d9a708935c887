// Where the gradients of the transitions and of the start scores are summed.
#pragma once

#include "tree_crf/table.h"

namespace fcl::FCL_TARGET::crf {

// Where a job adds the transitions' gradient, if anywhere: to totals of its own, or in place.
template <class T>
struct TableGradient {
  double* totals;
  T* in_place;
  bool clear_each;  // Must each edge's table in `in_place` be cleared at its step?
};

// Adds the marginals of pairs under the table at hand to a job's gradient.
template <class T>
class PairSums {
 public:
  PairSums(const Call<T>& call, const Table<T>& table, TableGradient<T> gradient)
      : transitions_(call.scores.transitions),
        table_(table),
        gradient_(gradient),
        pairs_(gradient.in_place ? allocate<T>(call.workspace, table.size * table.stride)
                                 : nullptr) {}

  FCL_INLINE void begin_step(const Step& step) const {
    const Index size = table_.size * table_.size;
    if (gradient_.clear_each) clear(gradient_.in_place + step.node * size, size);
  }

  // Adds ratios[p] * table weight[p][k] * weights[k] for `count` rows.
  template <class Layout>
  void add(const Layout& layout, const T* ratios, const T* weights, Index count,
           Index stride) const {
    if (count == 0 || !pairs_) return;
    layout.pair(table_, ratios, weights, pairs_, count, stride);
    gradient_.totals ? add_weighted(gradient_.totals) : add_weighted(gradient_.in_place);
  }

  void add_one(Index entry, double value) const {
    entry += table_.scores - transitions_;
    if (gradient_.totals) {
      gradient_.totals[entry] += value;
    } else if (gradient_.in_place) {
      gradient_.in_place[entry] += T(value);
    }
  }

 private:
  template <class Total>
  void add_weighted(Total* __restrict totals) const {
    const Index size = table_.size;
    totals += table_.scores - transitions_;
    for (Index parent = 0; parent < size; ++parent, totals += size) {
      const T* pairs = pairs_ + parent * table_.stride;
      const T* weights = table_.weights + parent * table_.stride;
      for (Index label = 0; label < size; ++label) totals[label] += pairs[label] * weights[label];
    }
  }

  const T* const transitions_;
  const Table<T>& table_;
  const TableGradient<T> gradient_;
  T* const pairs_;
};

// Collects the transitions' gradient from the jobs.
template <class T>
class TableGradients {
 public:
  TableGradients(const Call<T>& call, T* gradient)
      : gradient_(gradient),
        size_(transitions_size(call.structure)),
        jobs_(call.plan.jobs),
        by_job_(allocate<TableGradient<T>>(call.workspace, jobs_)) {
    const Structure& structure = call.structure;
    const bool shared = structure.tables == Tables::kShared;
    const bool per_edge = structure.tables == Tables::kPerEdge;
    // Totals keep jobs apart, and keep long sums precise, since the gold counts nearly cancel them.
    const Index terms = structure.batch * (shared ? structure.nodes : 1);
    use_totals_ = gradient && (shared || (per_edge && !call.plan.by_subtree)) &&
                  (jobs_ > 1 || terms >= 4 * structure.label_count);
    // Clearing each table just before its one visit saves a pass over memory.
    const bool clear_each = gradient && !use_totals_ && per_edge && !structure.own_trees &&
                            (call.plan.by_subtree || call.plan.block_count == 1);
    if (gradient && !use_totals_ && !clear_each) clear(gradient, size_);
    for (Index job = 0; job < jobs_; ++job) {
      double* totals = use_totals_ ? allocate_zeros<double>(call.workspace, size_) : nullptr;
      by_job_[job] = {totals, gradient, clear_each};
    }
    jobs_by_sample_ = gradient && per_edge && !use_totals_ ? 1 : jobs_;
  }

  const TableGradient<T>* by_job() const { return by_job_; }

  // How many jobs may add to the gradient at once if each takes its own samples.
  Index jobs_by_sample() const { return jobs_by_sample_; }

  void stop_clearing() {
    for (Index job = 0; job < jobs_; ++job) by_job_[job].clear_each = false;
  }

  void finish() const {
    if (!use_totals_) return;
    double* totals = by_job_[0].totals;
    for (Index job = 1; job < jobs_; ++job) {
      for (Index at = 0; at < size_; ++at) totals[at] += by_job_[job].totals[at];
    }
    for (Index at = 0; at < size_; ++at) gradient_[at] = T(totals[at]);
  }

 private:
  T* const gradient_;
  const Index size_, jobs_;
  TableGradient<T>* const by_job_;
  bool use_totals_;
  Index jobs_by_sample_;
};

// A start score counts like an emission of its root.
template <class T>
void find_start_gradient(const Call<T>& call, Scores<T> gradients) {
  const Structure& structure = call.structure;
  const Index nodes = structure.nodes, size = structure.label_count;
  const Index stride = structure.start_per_node ? size : 0, length = (nodes - 1) * stride + size;
  double* totals = allocate_zeros<double>(call.workspace, length);
  const auto add = [&](Index sample, Index node) {
    const T* source = gradients.emissions + (sample * nodes + node) * size;
    for (Index label = 0; label < size; ++label) totals[node * stride + label] += source[label];
  };
  if (!structure.own_trees && !structure.mask) {
    for (Index node = 0; node < nodes; ++node) {
      for (Index sample = 0; structure.parents[node] < 0 && sample < structure.batch; ++sample) {
        add(sample, node);
      }
    }
  } else {
    for (Index sample = 0; sample < structure.batch; ++sample) {
      const Index* parents = structure.parents + (structure.own_trees ? sample * nodes : 0);
      const std::uint8_t* mask = structure.mask ? structure.mask + sample * nodes : nullptr;
      for (Index node = 0; node < nodes; ++node) {
        if (mask && !mask[node]) continue;
        if (parents[node] < 0 || (mask && !mask[parents[node]])) add(sample, node);
      }
    }
  }
  for (Index at = 0; at < length; ++at) gradients.start[at] = T(totals[at]);
}

}  // namespace fcl::FCL_TARGET::crf
