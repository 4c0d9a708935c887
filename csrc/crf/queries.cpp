#include "crf/queries.h"

#include <numeric>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "crf/gold.h"
#include "crf/samples.h"
#include "crf/simplify.h"
#include "crf/topk.h"

namespace fcl::tree_crf {
namespace {

// So that a note of the count is exact in a float.
constexpr Index kMostThreads = 4096;

// The notes, counted from the end of a saved array. Each sample's total comes before them.
enum Note { kMethod = 1, kThreads, kLanes };

template <class T>
T* totals_in(Saved<T> saved, Index batch) {
  return saved.data + saved.size - kSavedNotes - batch;
}

template <class T>
Index plane_size(const Call<T>& call) {
  const Structure& structure = call.structure;
  const bool is_packed = call.plan.algorithm == Algorithm::kChain;
  return structure.nodes * call.plan.rows *
         (is_packed ? structure.label_count : call.plan.row_size);
}

// Rounding must not make a loss or an entropy negative. NaN stays.
double at_least_zero(double value) { return value < 0 ? 0 : value; }

}  // namespace

template <class T>
Queries<T>::Queries(const Problem<T>& problem, Index threads)
    : problem_(problem),
      kernels_(active_kernels<T>()),
      batch_(problem.structure.batch),
      threads_(std::clamp<Index>(threads, 1, kMostThreads)),
      totals_(allocate<double>(workspace_, padded_batch(problem.structure))) {}

template <class T>
template <class Body>
bool Queries<T>::run(Choices choices, const Body& body) {
  if (!simplify(problem_, workspace_)) return false;
  const std::optional<Plan> plan =
      make_plan(problem_.structure, choices, kernels_.tree.lanes, sizeof(T), threads_, workspace_);
  if (!plan) return false;
  route_.algorithm = plan->algorithm;
  route_.threads = plan->jobs;
  const bool valid =
      body(Call<T>{problem_.structure, problem_.scores, *plan, workspace_, interrupts_, route_});
  interrupts_.throw_if_pending();
  return valid;
}

// Has body(call, tables) fill the emissions' gradient and add to the transitions', and does the
// rest.
template <class T>
template <class Body>
bool Queries<T>::run_backward(Choices choices, Saved<const T> saved, Index planes,
                              Scores<T> gradients, const Body& body) {
  const T* notes = saved.data + saved.size;
  if (saved.size < kSavedNotes || notes[-kLanes] != T(kernels_.tree.lanes) ||
      !(notes[-kThreads] >= 1 && notes[-kThreads] <= kMostThreads)) {
    throw std::invalid_argument(
        "saved: expected what the forward pass left on this instruction set, got another array");
  }
  threads_ = Index(notes[-kThreads]);
  return run(choices, [&](const Call<T>& call) {
    check_size(call, saved.size, planes);
    TableGradients<T> tables(call, gradients.transitions);
    if (!body(call, tables)) return false;
    tables.finish();
    find_start_and_end_gradients(call, gradients);
    clear_forbidden(problem_, gradients);
    return true;
  });
}

// Returns whether body(call) has done the work.
template <class T>
template <class Body>
bool Queries<T>::try_binary(const Call<T>& call, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (!call.plan.tries_binary || call.scores.end) return false;
    route_.binary_gave_up = !body(call);
    interrupts_.throw_if_pending();
    if (route_.binary_gave_up) return false;
    route_.algorithm = Algorithm::kBinary;
    route_.threads =
        std::min(route_.threads, 1 + (batch_ - 1) / binary_block_samples(kernels_.tree.lanes));
    return true;
  }
  return false;
}

template <class T>
void Queries<T>::check_size(const Call<T>& call, Index size, Index planes) const {
  const Index least = planes * plane_size(call) + kSavedPerSample * batch_ + kSavedNotes;
  if (size >= least) return;
  throw std::invalid_argument("saved: expected at least " + std::to_string(least) +
                              " values, got " + std::to_string(size));
}

template <class T>
void Queries<T>::write_notes(Saved<T> saved, Method method) const {
  // Only a total's kind matters later, and a finite one might not be finite as a float.
  std::transform(totals_, totals_ + batch_, totals_in(saved, batch_),
                 [](double total) { return T(__builtin_isfinite(total) ? 0 : total); });
  T* notes = saved.data + saved.size;
  notes[-kMethod] = T(int(method));
  notes[-kThreads] = T(threads_);
  notes[-kLanes] = T(kernels_.tree.lanes);
}

template <class T>
T* Queries<T>::find_scales(const T* saved_totals, Values<const T> grad) {
  T* scales = allocate_filled(workspace_, padded_batch(problem_.structure), T(0));
  for (Index sample = 0; sample < batch_; ++sample) {
    const T incoming =
        grad.is_reduced ? *grad.data / T(grad.is_mean ? batch_ : 1) : grad.data[sample];
    scales[sample] = scale_for(saved_totals[sample], incoming);
  }
  return scales;
}

template <class T>
bool Queries<T>::find_log_partitions(const Call<T>& call, T* planes, Method* method) {
  *method = Method::kBinary;
  if (try_binary(call, [&](auto& of_floats) {
        return kernels_.binary.forward(of_floats, nullptr, totals_, planes);
      })) {
    return true;
  }
  *method = Method::kAsPlanned;
  const bool is_chain = call.plan.algorithm == Algorithm::kChain;
  return (is_chain ? kernels_.chain.sums : kernels_.tree.sums).log_partition(call, totals_, planes);
}

template <class T>
bool Queries<T>::find_gradients(const Call<T>& call, Method method, const Backward<T>& backward) {
  if (method != Method::kAsPlanned && try_binary(call, [&](auto& of_floats) {
        return kernels_.binary.gradients(of_floats, method == Method::kBinaryLoss, backward);
      })) {
    return true;
  }
  const bool is_chain = call.plan.algorithm == Algorithm::kChain;
  return (is_chain ? kernels_.chain.sums : kernels_.tree.sums).gradients(call, backward);
}

template <class T>
bool Queries<T>::forward(Values<T> values, Saved<T> saved) {
  return run(Choices::kAll, [&](const Call<T>& call) {
    if (saved.data) check_size(call, saved.size, kValuePlanes);
    const GoldLabels given = problem_.gold;
    const bool is_loss = given.labels || given.sets;
    Method method = Method::kBinaryLoss;
    if (!given.labels || !try_binary(call, [&](auto& of_floats) {
          return kernels_.binary.forward(of_floats, given.labels, totals_, saved.data);
        })) {
      if (!find_log_partitions(call, saved.data, &method)) return false;
      interrupts_.throw_if_pending();
      if (is_loss) {
        const Gold<T> gold(call, given);
        if (!gold.labels_are_in_range()) return false;
        gold.subtract_from(totals_);
      }
    }
    if (is_loss) std::transform(totals_, totals_ + batch_, totals_, at_least_zero);
    if (saved.data) write_notes(saved, method);
    if (values.is_reduced) {
      *values.data =
          T(std::accumulate(totals_, totals_ + batch_, 0.0) / (values.is_mean ? batch_ : 1));
    } else {
      std::copy_n(totals_, batch_, values.data);
    }
    return true;
  });
}

template <class T>
bool Queries<T>::backward(Saved<const T> saved, Values<const T> grad, Scores<T> gradients) {
  const auto find = [&](const Call<T>& call, TableGradients<T>& tables) {
    const T note = saved.data[saved.size - kMethod];
    const Method method = note == T(int(Method::kBinaryLoss)) ? Method::kBinaryLoss
                          : note == T(int(Method::kBinary))   ? Method::kBinary
                                                              : Method::kAsPlanned;
    const T* scales = find_scales(totals_in(saved, batch_), grad);
    if (!find_gradients(call, method, {saved.data, scales, gradients.emissions, tables.by_job()})) {
      return false;
    }
    interrupts_.throw_if_pending();
    const GoldLabels given = problem_.gold;
    if (method == Method::kBinaryLoss || !(given.labels || given.sets)) return true;
    const Gold<T> gold(call, given);
    if (!gold.labels_are_in_range()) return false;
    gold.subtract_gradient(scales, gradients.emissions, tables);
    return true;
  };
  return run_backward(Choices::kAll, saved, kValuePlanes, gradients, find);
}

// With the general passes. The planes are those of `saved`, if it has any.
template <class T>
bool Queries<T>::find_marginals(const Call<T>& call, T* result, T* planes, Saved<T> saved) {
  if (saved.data) check_size(call, saved.size, kMarginalPlanes);
  if (!kernels_.tree.marginals.marginals(call, totals_, result, planes, {})) return false;
  if (saved.data) write_notes(saved, Method::kAsPlanned);
  return true;
}

template <class T>
bool Queries<T>::marginals(T* result, Saved<T> saved) {
  return run(saved.data ? Choices::kEitherLayout : Choices::kAll, [&](const Call<T>& call) {
    if (call.plan.algorithm != Algorithm::kChain && !call.plan.tries_binary) {
      return find_marginals(call, result, saved.data, saved);
    }
    // The marginals are the gradient of the log-partition.
    T* planes = allocate<T>(workspace_, kValuePlanes * plane_size(call) + kSavedPerSample * batch_);
    Method method;
    if (!find_log_partitions(call, planes, &method)) return false;
    T* scales = allocate_filled(workspace_, padded_batch(call.structure), T(0));
    std::transform(totals_, totals_ + batch_, scales,
                   [](double total) { return scale_for(total, T(1)); });
    const TableGradients<T> none(call, nullptr);
    return find_gradients(call, method, {planes, scales, result, none.by_job()});
  });
}

template <class T>
bool Queries<T>::marginals_backward(Saved<const T> saved, const T* grad, Scores<T> gradients) {
  const auto find = [&](const Call<T>& call, TableGradients<T>& tables) {
    const T one = 1, *scales = find_scales(totals_in(saved, batch_), {&one, true, false});
    return kernels_.expectation.gradients(
        call, grad, {saved.data, scales, gradients.emissions, tables.by_job()});
  };
  return run_backward(Choices::kEitherLayout, saved, kMarginalPlanes, gradients, find);
}

template <class T>
bool Queries<T>::entropy(T* result, Saved<T> saved) {
  return run(Choices::kEitherLayout, [&](const Call<T>& call) {
    T* planes =
        saved.data ? saved.data : allocate<T>(workspace_, kMarginalPlanes * plane_size(call));
    double* entropies = allocate<double>(workspace_, batch_);
    if (!find_marginals(call, nullptr, planes, saved) ||
        !kernels_.expectation.entropy(call, planes, entropies)) {
      return false;
    }
    for (Index sample = 0; sample < batch_; ++sample) {
      result[sample] = scale_for(totals_[sample], T(at_least_zero(entropies[sample])));
    }
    return true;
  });
}

template <class T>
bool Queries<T>::entropy_backward(Saved<const T> saved, const T* grad, Scores<T> gradients) {
  const auto find = [&](const Call<T>& call, TableGradients<T>& tables) {
    const T* scales = find_scales(totals_in(saved, batch_), {grad, false, false});
    return kernels_.expectation.gradients(
        call, nullptr, {saved.data, scales, gradients.emissions, tables.by_job()});
  };
  return run_backward(Choices::kEitherLayout, saved, kMarginalPlanes, gradients, find);
}

// They are the gradient of the log-partition, were each edge of each sample to have its own table.
template <class T>
bool Queries<T>::pair_marginals(T* result) {
  return run(Choices::kLabelsInLanes, [&](const Call<T>& call) {
    T* of_nodes =
        allocate<T>(workspace_, batch_ * call.structure.nodes * call.structure.label_count);
    return kernels_.tree.marginals.marginals(call, totals_, of_nodes, nullptr,
                                             {nullptr, result, Clearing::kAtEachBlock, true});
  });
}

template <class T>
void Queries<T>::unlabel_impossible(Index* labels, Index per_sample) const {
  for (Index sample = 0; sample < batch_; ++sample) {
    if (!__builtin_isfinite(totals_[sample]))
      std::fill_n(labels + sample * per_sample, per_sample, -1);
  }
}

template <class T>
bool Queries<T>::decode(Index* labels) {
  return run(Choices::kAll, [&](const Call<T>& call) {
    if (try_binary(call,
                   [&](auto& of_floats) { return kernels_.binary.decode(of_floats, labels); })) {
      return true;
    }
    const bool is_chain = call.plan.algorithm == Algorithm::kChain;
    if (!(is_chain ? kernels_.chain.decode : kernels_.maxima.decode)(call, totals_, labels)) {
      return false;
    }
    unlabel_impossible(labels, call.structure.nodes);
    return true;
  });
}

template <class T>
bool Queries<T>::topk(Index k, T* scores, Index* labels) {
  return run(Choices::kEitherLayout, [&](const Call<T>& call) {
    T* beliefs =
        allocate<T>(workspace_, batch_ * call.structure.nodes * call.structure.label_count);
    if (!kernels_.maxima.beliefs(call, totals_, beliefs)) return false;
    interrupts_.throw_if_pending();
    find_topk(call, totals_, beliefs, k, scores, labels);
    return true;
  });
}

template <class T>
bool Queries<T>::sample(const T* noise, Index draws, Index* labels) {
  return run(Choices::kLabelsInLanes, [&](const Call<T>& call) {
    if (!kernels_.tree.marginals.sample(call, totals_, noise, draws, labels)) return false;
    unlabel_impossible(labels, draws * call.structure.nodes);
    return true;
  });
}

template class Queries<float>;
template class Queries<double>;

}  // namespace fcl::tree_crf
