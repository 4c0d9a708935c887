// The tree CRF's entry points, compiled once per target.
#include "tree_crf/binary.h"
#include "tree_crf/gold.h"
#include "tree_crf/jobs.h"

namespace fcl::FCL_TARGET::crf {
namespace {

template <class T>
Messages<T> allocate_messages(const Call<T>& call) {
  T* planes = allocate<T>(call.workspace, 2 * plane_size(call));
  return {planes, planes + plane_size(call)};
}

// An impossible sample adds to no gradient, and NaN spreads over its own sample.
template <class T>
T scale_for(double value, T scale) {
  return __builtin_isfinite(value) ? scale : __builtin_isinf(value) ? 0 : kNaN<T>;
}

// Calls body(binary) if the problem suits that, and returns whether it has done the work.
template <class T, class Body>
bool try_binary(const Call<T>& call, bool sums, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (Binary::suits(call)) return body(Binary(call, sums));
  }
  return false;
}

// The loss is the log-partition less that of the labellings which agree with the given labels.
// Where all are known, there is only one. Returns null if a label is out of range.
template <class T>
const double* find_values(const Call<T>& call, T* saved) {
  const Index batch = call.structure.batch, plane = plane_size(call);
  T* incoming = saved ? saved : allocate<T>(call.workspace, plane);
  double* gold = nullptr;
  if (call.structure.labels) {
    gold = allocate<double>(call.workspace, batch);
    const Labels labels = for_each_known_sample(
        call, call.plan.jobs,
        [&](const auto& known, Index sample, Index) { gold[sample] = known.score(call.scores); });
    if (labels == Labels::kOutOfRange) return nullptr;
    if (labels == Labels::kSomeUnknown) {
      gold = run_upward<SumProduct>(call, true, {incoming, nullptr});
    }
  }
  double* totals = run_upward<SumProduct>(call, false, {incoming, saved ? saved + plane : nullptr});
  for (Index sample = 0; gold && sample < batch; ++sample) {
    totals[sample] =
        __builtin_isinf(totals[sample]) ? kInfinity<double> : totals[sample] - gold[sample];
  }
  return totals;
}

template <class T>
bool forward(const Call<T>& call, T* values, T* saved) {
  const Index batch = call.structure.batch;
  const double* found = nullptr;
  const bool is_binary = try_binary(call, true, [&](auto binary) {
    double* totals = allocate<double>(call.workspace, padded_batch(call));
    found = totals;
    return binary.forward(totals, saved ? saved : allocate<T>(call.workspace, binary.saved_size()));
  });
  if (!is_binary && !(found = find_values(call, saved))) return false;
  for (Index sample = 0; sample < batch; ++sample) {
    // Rounding must not make a loss negative.
    values[sample] = T(call.structure.labels ? max(0.0, found[sample]) : found[sample]);
  }
  if (saved) {
    __builtin_memcpy(saved + 2 * plane_size(call), values, batch * sizeof(T));
    saved[2 * plane_size(call) + batch] = is_binary;
  }
  return true;
}

// Returns false if a label is out of range.
template <class T>
bool find_gradients(const Call<T>& call, const T* saved, T* scales, T* of_emissions,
                    TableGradients<T>& tables) {
  const Structure& structure = call.structure;
  const Index batch = structure.batch;
  run_downward(call, false, {saved, saved + plane_size(call)}, scales, of_emissions,
               tables.by_job());
  tables.stop_clearing();

  Labels labels = Labels::kKnown;
  if (structure.labels) {
    for (Index sample = 0; sample < batch; ++sample) scales[sample] = -scales[sample];
    labels = for_each_known_sample(
        call, tables.jobs_by_sample(), [&](const auto& known, Index sample, Index job) {
          known.add_gradient(scales[sample], of_emissions, tables.by_job()[job]);
          scales[sample] = 0;  // The clamped pass is for the others.
        });
  }
  if (labels == Labels::kOutOfRange) return false;
  if (labels == Labels::kSomeUnknown) {
    const Index size = batch * structure.nodes * structure.label_count;
    const Messages<T> messages = allocate_messages(call);
    T* marginals = allocate<T>(call.workspace, size);
    run_upward<SumProduct>(call, true, messages);
    run_downward(call, true, {messages.incoming, messages.sums}, scales, marginals,
                 tables.by_job());
    for (Index at = 0; at < size; ++at) of_emissions[at] += marginals[at];
  }
  return true;
}

template <class T>
bool backward(const Call<T>& call, const T* saved, const T* grad_values, Scores<T> gradients) {
  const Index batch = call.structure.batch;
  const T* values = saved + 2 * plane_size(call);
  T* scales = allocate_zeros<T>(call.workspace, padded_batch(call));
  for (Index sample = 0; sample < batch; ++sample) {
    scales[sample] = scale_for(values[sample], grad_values[sample]);
  }
  TableGradients<T> tables(call, gradients.transitions);
  const bool is_binary =
      values[batch] != 0 && try_binary(call, true, [&](auto binary) {
        return binary.backward(saved, scales, gradients.emissions, tables.by_job());
      });
  if (!is_binary && !find_gradients(call, saved, scales, gradients.emissions, tables)) return false;
  tables.finish();
  if (gradients.start) find_start_gradient(call, gradients);
  return true;
}

template <class T>
Messages<const T> find_marginals(const Call<T>& call, T* result) {
  const Messages<T> messages = allocate_messages(call);
  const double* totals = run_upward<SumProduct>(call, false, messages);
  T* scales = allocate_zeros<T>(call.workspace, padded_batch(call));
  for (Index sample = 0; sample < call.structure.batch; ++sample) {
    scales[sample] = scale_for(totals[sample], T(1));
  }
  run_downward<T>(call, false, {messages.incoming, messages.sums}, scales, result, nullptr);
  return {messages.incoming, messages.sums};
}

template <class T>
void marginals(const Call<T>& call, T* result) {
  const bool is_binary = try_binary(call, true, [&](auto binary) {
    T* saved = allocate<T>(call.workspace, binary.saved_size());
    T* scales = allocate<T>(call.workspace, padded_batch(call));
    for (Index sample = 0; sample < padded_batch(call); ++sample) scales[sample] = 1;
    return binary.forward(allocate<double>(call.workspace, padded_batch(call)), saved) &&
           binary.backward(saved, scales, result, nullptr);
  });
  if (!is_binary) find_marginals(call, result);
}

template <class T>
void marginals_backward(const Call<T>& call, const T* grad_marginals, Scores<T> gradients) {
  const Structure& structure = call.structure;
  T* marginals =
      allocate<T>(call.workspace, structure.batch * structure.nodes * structure.label_count);
  const RewardInputs<T> inputs{find_marginals(call, marginals), marginals, grad_marginals,
                               allocate_zeros<T>(call.workspace, plane_size(call)),
                               allocate<T>(call.workspace, plane_size(call))};
  TableGradients<T> tables(call, gradients.transitions);
  run_rewards(call, inputs, gradients.emissions, tables.by_job());
  tables.finish();
  if (gradients.start) find_start_gradient(call, gradients);
}

template <class T>
void decode(const Call<T>& call, Index* labels) {
  if (try_binary(call, false, [&](auto binary) { return binary.decode(labels); })) return;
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

extern const Kernels<float> kFloatKernels{kLanesOf<float>,    forward, backward, marginals,
                                          marginals_backward, decode};
extern const Kernels<double> kDoubleKernels{kLanesOf<double>,   forward, backward, marginals,
                                            marginals_backward, decode};

}  // namespace fcl::FCL_TARGET::crf
