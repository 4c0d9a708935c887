#include "crf/gradients.h"

#include "crf/loops.h"
#include "crf/tree.h"

namespace fcl::tree_crf {
namespace {

// Totals in double precision keep jobs apart. They also keep long sums precise, which matters
// because the gold counts nearly cancel them. Short sums are not worth the extra passes over
// memory.
bool needs_totals(const Structure& structure, const Plan& plan) {
  const bool jobs_have_own_tables =
      structure.tables == Tables::kPerSample || (structure.tables == Tables::kPerEdge && plan.cuts);
  const Index terms = structure.batch * structure.nodes / structure.table_count;
  return !jobs_have_own_tables && (plan.jobs > 1 || terms >= 4 * structure.label_count);
}

Clearing clearing_in_place(const Structure& structure, const Plan& plan) {
  if (structure.tables == Tables::kPerSample) return Clearing::kAtEachBlock;
  const bool one_visit_per_table =
      structure.tables == Tables::kPerEdge && !structure.own_trees && plan.block_count == 1;
  return one_visit_per_table ? Clearing::kAtEachStep : Clearing::kDone;
}

}  // namespace

template <class T>
TableGradients<T>::TableGradients(const Call<T>& call, T* gradient)
    : structure_(call.structure),
      gradient_(gradient),
      size_(structure_.table_count * table_size(structure_)),
      jobs_(call.plan.jobs),
      by_job_(allocate<TableGradient<T>>(call.workspace, jobs_)) {
  const bool has_totals = gradient && needs_totals(structure_, call.plan);
  const bool in_place = gradient && !has_totals;
  const Clearing clearing = in_place ? clearing_in_place(structure_, call.plan) : Clearing::kDone;
  if (in_place && clearing == Clearing::kDone) std::fill_n(gradient, size_, T(0));
  for (Index job = 0; job < jobs_; ++job) {
    double* totals = has_totals ? allocate_filled(call.workspace, size_, 0.0) : nullptr;
    by_job_[job] = {totals, gradient, clearing, false};
  }
}

template <class T>
Index TableGradients<T>::share_by_sample() {
  for (Index job = 0; job < jobs_; ++job) by_job_[job].clearing = Clearing::kDone;
  const bool would_race = gradient_ && !by_job_->totals && structure_.tables != Tables::kPerSample;
  return would_race ? 1 : jobs_;
}

template <class T>
void TableGradients<T>::finish() const {
  double* totals = by_job_->totals;
  if (!totals) return;
  for (Index job = 1; job < jobs_; ++job) {
    for (Index at = 0; at < size_; ++at) totals[at] += by_job_[job].totals[at];
  }
  std::copy_n(totals, size_, gradient_);
}

template <class T>
void find_start_and_end_gradients(const Call<T>& call, Scores<T> gradients) {
  const Structure& structure = call.structure;
  const Index batch = structure.batch, nodes = structure.nodes, size = structure.label_count;
  const auto add = [&](Index sample, Index node, double* totals) {
    const T* source = gradients.emissions + (sample * nodes + node) * size;
    for (Index label = 0; label < size; ++label) totals[label] += source[label];
  };
  if (gradients.start) {
    const Index length = structure.start_per_node ? nodes * size : size;
    double* totals = allocate_filled(call.workspace, length, 0.0);
    const bool same_roots = !structure.own_trees && !structure.mask;
    for (Index tree = 0; tree < (same_roots ? 1 : batch); ++tree) {
      for_each_node(structure, tree, [&](Index node, Index parent) {
        for (Index sample = tree; parent < 0 && sample < (same_roots ? batch : tree + 1);
             ++sample) {
          add(sample, node, start_of(structure, totals, node));
        }
      });
    }
    std::copy_n(totals, length, gradients.start);
  }
  if (gradients.end) {
    double* totals = allocate_filled(call.workspace, size, 0.0);
    for (Index sample = 0; sample < batch; ++sample) {
      if (const Index leaf = leaf_of_chain(structure, sample); leaf >= 0) add(sample, leaf, totals);
    }
    std::copy_n(totals, size, gradients.end);
  }
}

template class TableGradients<float>;
template class TableGradients<double>;
template void find_start_and_end_gradients(const Call<float>&, Scores<float>);
template void find_start_and_end_gradients(const Call<double>&, Scores<double>);

}  // namespace fcl::tree_crf
