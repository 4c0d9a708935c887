// Where the gradients of the transitions and of the start scores are summed.
#pragma once

#include "crf/layout.h"

namespace fcl::FCL_TARGET::crf {

// Where a job adds the transitions' gradient, if anywhere: to totals of its own, or in place.
template <class T>
struct TableGradient {
  double* totals;
  T* in_place;
  bool clear_each;  // Must each edge's table in `in_place` be cleared at its step?
};

// Adds ratios[p] * table weight[p][k] * weights[k] to a job's gradient, for pairs of rows. It holds
// those of one table back until there are enough for a deep product.
template <class T>
class PairSums {
 public:
  struct Rows {
    T *ratios, *weights;
  };

  PairSums(const Call<T>& call, TableGradient<T> gradient, Index most_at_once)
      : gradient_(gradient),
        size_(call.structure.label_count),
        stride_(spaced<T>(call.plan.row_size)),
        capacity_(gradient.in_place ? max(most_at_once, depth_for(call.plan)) : most_at_once),
        rows_{allocate<T>(call.workspace, capacity_ * stride_),
              allocate<T>(call.workspace, capacity_ * stride_)},
        pairs_(gradient.in_place
                   ? allocate<T>(call.workspace, size_ * spaced<T>(round_up(size_, kLanesOf<T>)))
                   : nullptr) {}

  FCL_INLINE void begin_step(const Step& step) const {
    if (gradient_.clear_each) clear(gradient_.in_place + step.node * size_ * size_, size_ * size_);
  }

  // Makes room for `count` rows to be filled, and then held.
  template <class Layout>
  FCL_INLINE Rows next_rows(const Layout& layout, const Table<T>& table, Index count) {
    if (held_.end + count > capacity_) {
      add(layout, table);
      held_ = {0, 0};
    }
    return {rows_.ratios + held_.end * stride_, rows_.weights + held_.end * stride_};
  }

  FCL_INLINE void hold(Index count) { held_.end += pairs_ ? count : 0; }

  // Adds the rows that are held, which must be of this table.
  template <class Layout>
  FCL_OUTLINE void add(const Layout& layout, const Table<T>& table) {
    if (held_.size() == 0) return;
    const Index at = held_.begin * stride_;
    if (Layout::kSamples == 1 && held_.size() == 1) {  // As a table per sample has.
      const T *ratios = rows_.ratios + at, *weights = rows_.weights + at;
      add_weighted(table,
                   [=](Index parent, Index label) { return ratios[parent] * weights[label]; });
    } else {
      layout.pair(table, rows_.ratios + at, rows_.weights + at, pairs_, held_.size(), stride_);
      add_weighted(table, [pairs = pairs_, stride = table.stride](Index parent, Index label) {
        return pairs[parent * stride + label];
      });
    }
    held_.begin = held_.end;
  }

  void add_one(Index entry, double value) const {
    if (gradient_.totals) {
      gradient_.totals[entry] += value;
    } else if (gradient_.in_place) {
      gradient_.in_place[entry] += T(value);
    }
  }

 private:
  // Rows enough to outweigh adding their product to the gradient. Rows of many samples count more.
  static Index depth_for(const Plan& plan) { return plan.samples_in_lanes ? 32 : 128; }

  template <class Pair>
  FCL_INLINE void add_weighted(const Table<T>& table, const Pair& pair) const {
    const auto add_to = [&, size = size_](auto* __restrict totals) FCL_LAMBDA {
      for (Index parent = 0; parent < size; ++parent, totals += size) {
        const T* weights = table.weights + parent * table.stride;
        for (Index label = 0; label < size; ++label) {
          totals[label] += pair(parent, label) * weights[label];
        }
      }
    };
    gradient_.totals ? add_to(gradient_.totals + table.offset)
                     : add_to(gradient_.in_place + table.offset);
  }

  const TableGradient<T> gradient_;
  const Index size_, stride_, capacity_;
  const Rows rows_;
  T* const pairs_;
  Range held_{};
};

// Collects the transitions' gradient from the jobs.
template <class T>
class TableGradients {
 public:
  TableGradients(const Call<T>& call, T* gradient)
      : structure_(call.structure),
        gradient_(gradient),
        size_(transitions_size(structure_)),
        jobs_(call.plan.jobs),
        by_job_(allocate<TableGradient<T>>(call.workspace, jobs_)) {
    const bool shared = structure_.tables == Tables::kShared;
    const bool per_edge = gradient && structure_.tables == Tables::kPerEdge;
    // Totals keep jobs apart, and keep long sums precise, since the gold counts nearly cancel them.
    const Index terms = structure_.batch * (shared ? structure_.nodes : 1);
    use_totals_ = gradient && (shared || (per_edge && !call.plan.cuts)) &&
                  (jobs_ > 1 || terms >= 4 * structure_.label_count);
    // Clearing a table just before its visit saves a pass over memory.
    const bool clear_each =
        per_edge && !use_totals_ && !structure_.own_trees && call.plan.block_count == 1;
    if (gradient && (shared || per_edge) && !use_totals_ && !clear_each) clear(gradient, size_);
    for (Index job = 0; job < jobs_; ++job) {
      double* totals = use_totals_ ? allocate_zeros<double>(call.workspace, size_) : nullptr;
      by_job_[job] = {totals, gradient, clear_each};
    }
  }

  const TableGradient<T>& of_job(Index job) const { return by_job_[job]; }

  void begin_block(const Block& block) const {
    if (!gradient_ || structure_.tables != Tables::kPerSample) return;
    const Index size = table_offset(structure_, 1, 0);
    clear(gradient_ + block.samples.begin * size, block.samples.size() * size);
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
  const Structure& structure_;
  T* const gradient_;
  const Index size_, jobs_;
  TableGradient<T>* const by_job_;
  bool use_totals_;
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
