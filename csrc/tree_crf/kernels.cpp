// The tree CRF's entry points, compiled once per target.
#include "tree_crf/gold.h"
#include "tree_crf/jobs.h"

namespace fcl::FCL_TARGET::crf {
namespace {

template <class T>
Messages<T> allocate_messages(const Call<T>& call) {
  T* planes = allocate<T>(call.workspace, 2 * plane_size(call));
  return {planes, planes + plane_size(call)};
}

template <class T>
Labels inspect_batch(const Call<T>& call) {
  const Structure& structure = call.structure;
  Labels* states = allocate<Labels>(call.workspace, structure.batch);
  for_each_by_job(structure.batch, call.plan.jobs,
                  [&](Index sample, Index) { states[sample] = inspect_labels(structure, sample); });
  Labels worst = Labels::kKnown;
  for (Index sample = 0; sample < structure.batch; ++sample) worst = max(worst, states[sample]);
  return worst;
}

// An impossible sample adds to no gradient, and NaN spreads over its own sample.
template <class T>
T scale_for(double value, T scale) {
  return __builtin_isfinite(value) ? scale : __builtin_isinf(value) ? 0 : kNaN<T>;
}

// The loss is the log-partition less that of the labellings which agree with the given labels.
// Where all are known, there is only one.
template <class T>
bool forward(const Call<T>& call, T* values, T* saved) {
  const Index batch = call.structure.batch, plane = plane_size(call);
  T* incoming = saved ? saved : allocate<T>(call.workspace, plane);
  double* gold = nullptr;
  if (call.structure.labels) {
    const Labels labels = inspect_batch(call);
    if (labels == Labels::kOutOfRange) return false;
    if (labels == Labels::kSomeUnknown) {
      gold = run_upward<SumProduct>(call, true, {incoming, nullptr});
    } else {
      gold = allocate<double>(call.workspace, batch);
      for_each_by_job(batch, call.plan.jobs,
                      [&](Index sample, Index) { gold[sample] = gold_score(call, sample); });
    }
  }
  const double* totals =
      run_upward<SumProduct>(call, false, {incoming, saved ? saved + plane : nullptr});
  for (Index sample = 0; sample < batch; ++sample) {
    double value = totals[sample];
    if (gold && !__builtin_isnan(value)) {
      // Rounding must not make the loss negative.
      value = __builtin_isinf(value) ? kInfinity<double> : max(0.0, value - gold[sample]);
    }
    values[sample] = T(value);
    if (saved) saved[2 * plane + sample] = T(value);
  }
  return true;
}

template <class T>
bool backward(const Call<T>& call, const T* saved, const T* grad_values, Scores<T> gradients) {
  const Structure& structure = call.structure;
  const Index batch = structure.batch, plane = plane_size(call);
  const Labels labels = structure.labels ? inspect_batch(call) : Labels::kKnown;
  if (labels == Labels::kOutOfRange) return false;

  T* scales = allocate_zeros<T>(call.workspace, padded_batch(call));
  for (Index sample = 0; sample < batch; ++sample) {
    scales[sample] = scale_for(saved[2 * plane + sample], grad_values[sample]);
  }
  TableGradients<T> tables(call, gradients.transitions);
  run_downward(call, false, {saved, saved + plane}, scales, gradients.emissions, tables.by_job());
  tables.stop_clearing();

  for (Index sample = 0; sample < batch; ++sample) scales[sample] = -scales[sample];
  if (labels == Labels::kSomeUnknown) {
    const Index size = batch * structure.nodes * structure.label_count;
    const Messages<T> messages = allocate_messages(call);
    T* marginals = allocate<T>(call.workspace, size);
    run_upward<SumProduct>(call, true, messages);
    run_downward(call, true, {messages.incoming, messages.sums}, scales, marginals,
                 tables.by_job());
    for (Index at = 0; at < size; ++at) gradients.emissions[at] += marginals[at];
  } else if (structure.labels) {
    for_each_by_job(batch, tables.jobs_by_sample(), [&](Index sample, Index job) {
      add_gold_gradient(structure, sample, scales[sample], gradients.emissions,
                        tables.by_job()[job]);
    });
  }
  tables.finish();
  if (gradients.start) find_start_gradient(call, gradients);
  return true;
}

template <class T>
void marginals(const Call<T>& call, T* result) {
  const Messages<T> messages = allocate_messages(call);
  const double* totals = run_upward<SumProduct>(call, false, messages);
  T* scales = allocate_zeros<T>(call.workspace, padded_batch(call));
  for (Index sample = 0; sample < call.structure.batch; ++sample) {
    scales[sample] = scale_for(totals[sample], T(1));
  }
  run_downward<T>(call, false, {messages.incoming, messages.sums}, scales, result, nullptr);
}

template <class T>
void decode(const Call<T>& call, Index* labels) {
  const Index batch = call.structure.batch, nodes = call.structure.nodes;
  const auto give_none = [&](Index first_sample, Index samples) {
    for (Index at = 0; at < samples * nodes; ++at) labels[first_sample * nodes + at] = -1;
  };
  if (call.structure.own_trees && call.structure.mask) give_none(0, batch);
  T* beliefs = allocate<T>(call.workspace, plane_size(call));
  const double* totals = run_upward<MaxSum>(call, false, {beliefs, nullptr});
  run_backtrack(call, beliefs, labels);
  for (Index sample = 0; sample < batch; ++sample) {
    if (!__builtin_isfinite(totals[sample])) give_none(sample, 1);
  }
}

}  // namespace

extern const Kernels<float> kFloatKernels{kLanesOf<float>, forward, backward, marginals, decode};
extern const Kernels<double> kDoubleKernels{kLanesOf<double>, forward, backward, marginals, decode};

}  // namespace fcl::FCL_TARGET::crf
