// The tree CRF's entry points, compiled once per target. They choose between the ways to do a call.
#include "crf/binary_maxima.h"
#include "crf/binary_sums.h"
#include "crf/calls.h"
#include "crf/labels_in_lanes.h"
#include "crf/samples_in_lanes.h"

namespace fcl::FCL_TARGET::crf {
namespace {

// Calls body(binary) if the problem suits that, and returns whether it has done the work.
template <class Way, class T, class Body>
bool try_binary(const Call<T>& call, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (Binary::suits(call)) return body(Way(call));
  }
  return false;
}

// Returns body(calls), in the plan's layout.
template <class T, class Body>
bool in_general(const Call<T>& call, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (call.plan.samples_in_lanes) return body(Calls<SamplesInLanes>(call));
  }
  return body(Calls<LabelsInLanes<T>>(call));
}

template <class T>
bool forward(const Call<T>& call, T* values, Saved<T> saved) {
  double* found = allocate<double>(call.workspace, padded_batch(call));
  const bool is_binary = try_binary<BinarySums>(call, [&](auto binary) {
    return binary.forward(
        found, saved.planes ? saved.planes : allocate<T>(call.workspace, binary.saved_size()));
  });
  if (!is_binary &&
      !in_general(call, [&](auto calls) { return calls.forward(found, saved.planes); })) {
    return false;
  }
  for (Index sample = 0; sample < call.structure.batch; ++sample) {
    // Rounding must not make a loss negative.
    values[sample] = T(call.structure.labels ? max(0.0, found[sample]) : found[sample]);
    if (saved.planes) saved.values[sample] = values[sample];
  }
  if (saved.planes) *saved.is_binary = is_binary;
  return true;
}

// Has find(tables) fill the emissions' gradient and add to the transitions', and does the rest.
template <class T, class Find>
bool find_gradients(const Call<T>& call, Scores<T> gradients, const Find& find) {
  const TableGradients<T> tables(call, gradients.transitions);
  if (!find(tables)) return false;
  tables.finish();
  if (gradients.start) find_start_gradient(call, gradients);
  return true;
}

template <class T>
bool backward(const Call<T>& call, Saved<const T> saved, const T* grad_values,
              Scores<T> gradients) {
  T* scales = allocate_zeros<T>(call.workspace, padded_batch(call));
  for (Index sample = 0; sample < call.structure.batch; ++sample) {
    scales[sample] = scale_for(saved.values[sample], grad_values[sample]);
  }
  return find_gradients(call, gradients, [&](const TableGradients<T>& tables) {
    const bool is_binary = *saved.is_binary != 0 && try_binary<BinarySums>(call, [&](auto binary) {
      return binary.backward(saved.planes, scales, gradients.emissions, &tables);
    });
    return is_binary || in_general(call, [&](auto calls) {
             return calls.backward(saved.planes, scales, gradients.emissions, tables);
           });
  });
}

template <class T>
bool marginals(const Call<T>& call, T* result, Saved<T> saved) {
  const bool is_binary = !saved.planes && try_binary<BinarySums>(call, [&](auto binary) {
    T* kept = allocate<T>(call.workspace, binary.saved_size());
    T* scales = allocate<T>(call.workspace, padded_batch(call));
    for (Index sample = 0; sample < padded_batch(call); ++sample) scales[sample] = 1;
    return binary.forward(allocate<double>(call.workspace, padded_batch(call)), kept) &&
           binary.backward(kept, scales, result, nullptr);
  });
  return is_binary ||
         in_general(call, [&](auto calls) { return calls.marginals(result, saved.planes); });
}

template <class T>
bool marginals_backward(const Call<T>& call, Saved<const T> saved, const T* grad_marginals,
                        Scores<T> gradients) {
  return find_gradients(call, gradients, [&](const TableGradients<T>& tables) {
    return in_general(call, [&](auto calls) {
      return calls.marginals_backward(saved.planes, grad_marginals, gradients.emissions, tables);
    });
  });
}

template <class T>
bool decode(const Call<T>& call, Index* labels) {
  return try_binary<BinaryMaxima>(call, [&](auto binary) { return binary.decode(labels); }) ||
         in_general(call, [&](auto calls) { return calls.decode(labels); });
}

}  // namespace

extern const Kernels<float> kFloatKernels{kLanesOf<float>,    forward, backward, marginals,
                                          marginals_backward, decode};
extern const Kernels<double> kDoubleKernels{kLanesOf<double>,   forward, backward, marginals,
                                            marginals_backward, decode};

}  // namespace fcl::FCL_TARGET::crf
