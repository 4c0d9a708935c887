#include "crf/queries.h"

#include <numeric>
#include <type_traits>
#include <utility>

#include "crf/dead_labels.h"
#include "crf/gold.h"
#include "crf/loops.h"
#include "crf/pair_rewards.h"
#include "crf/simplify.h"
#include "crf/topk.h"

namespace fcl::tree_crf {
namespace {

template <class T>
constexpr T kOne = 1;
template <class T>
constexpr Values<const T> kOnes{&kOne<T>, true, false};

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
  if (!std::exchange(is_simplified_, true) && !simplify(problem_, workspace_)) return false;
  const std::optional<Plan> plan =
      make_plan(problem_.structure, choices, kernels_.tree.lanes, sizeof(T), threads_, workspace_);
  if (!plan) return false;
  route_.algorithm = plan->algorithm;
  route_.threads = plan->jobs;
  Call<T> call{problem_.structure, problem_.scores, *plan, workspace_, interrupts_, route_};
  const auto attempt = [&] {
    const bool valid = body(call);
    interrupts_.throw_if_pending();
    return valid;
  };
  // A backward pass knows of a huge score from the start.
  if (!route_.met_huge_score) {
    route_.met_huge_score = has_huge_boundary_score(call);
    if (!attempt()) return false;
    if (!route_.met_huge_score) return true;
  }
  route_.declined = has_huge_boundary_score(call) || has_huge_transition(call);
  if (route_.declined) return true;
  call.scores.emissions = without_dead_labels(call);
  return attempt();
}

// The gold labels may be ones that `call` has lost as dead.
template <class T>
Call<T> Queries<T>::with_all_labels(Call<T> call) const {
  call.scores = problem_.scores;
  return call;
}

// Has body(call, tables) fill the emissions' gradient and add to the transitions', and does the
// rest.
template <class T>
template <class Body>
bool Queries<T>::run_backward(Choices choices, Scores<T> gradients, const Body& body) {
  return run(choices, [&](const Call<T>& call) {
    TableGradients<T> tables(call, gradients.transitions);
    if (!body(call, tables)) return false;
    tables.finish();
    find_start_and_end_gradients(call, gradients);
    clear_forbidden(problem_, gradients);
    return true;
  });
}

// The order of the saved planes depends on the plan, so a backward pass takes the forward pass's
// count of threads. If that pass had other vectors, forward(room) repeats it.
template <class T>
template <class Forward>
bool Queries<T>::resume(Saved<const T>& saved, const Forward& forward) {
  if (const auto notes = saved.read_notes(); notes && notes->lanes == kernels_.tree.lanes) {
    threads_ = notes->threads;
    method_ = notes->method;
    route_.met_huge_score = notes->met_huge_score;
    return true;
  }
  T* room = allocate<T>(workspace_, saved.size);
  saved.data = room;
  route_.repeated_forward = true;
  return forward(Saved<T>{room, saved.size});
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
void Queries<T>::write_notes(Saved<T> saved) const {
  saved.write(totals_, batch_, {method_, threads_, kernels_.tree.lanes, route_.met_huge_score});
}

template <class T>
template <class Total>
T* Queries<T>::find_scales(const Total* totals, Values<const T> grad) {
  T* scales = allocate_filled(workspace_, padded_batch(problem_.structure), T(0));
  for (Index sample = 0; sample < batch_; ++sample) {
    const T incoming =
        grad.is_reduced ? *grad.data / T(grad.is_mean ? batch_ : 1) : grad.data[sample];
    scales[sample] = scale_for(totals[sample], incoming);
  }
  return scales;
}

template <class T>
bool Queries<T>::find_log_partitions(const Call<T>& call, T* planes) {
  const bool is_binary = try_binary(call, [&](auto& of_floats) {
    return kernels_.binary.forward(of_floats, nullptr, totals_, planes);
  });
  method_ = is_binary ? Method::kBinary : Method::kAsPlanned;
  return is_binary || kernels_.sums(call.plan).log_partition(call, totals_, planes);
}

template <class T>
bool Queries<T>::find_gradients(const Call<T>& call, const Backward<T>& backward) {
  if (method_ != Method::kAsPlanned && try_binary(call, [&](auto& of_floats) {
        return kernels_.binary.gradients(of_floats, method_ == Method::kBinaryLoss, backward);
      })) {
    return true;
  }
  return kernels_.sums(call.plan).gradients(call, backward);
}

template <class T>
bool Queries<T>::forward(Values<T> values, Saved<T> saved) {
  return run(Choices::kAll, [&](const Call<T>& call) {
    saved.check_size(call);
    const GoldLabels given = problem_.gold;
    const bool is_loss = given.labels || given.sets;
    method_ = Method::kBinaryLoss;
    if (!given.labels || !try_binary(call, [&](auto& of_floats) {
          return kernels_.binary.forward(of_floats, given.labels, totals_, saved.data);
        })) {
      if (!find_log_partitions(call, saved.data)) return false;
      interrupts_.throw_if_pending();
      if (is_loss) {
        const Call<T> whole = with_all_labels(call);
        const Gold<T> gold(whole, given);
        if (!gold.labels_are_in_range()) return false;
        gold.subtract_from(totals_);
      }
    }
    if (is_loss) std::transform(totals_, totals_ + batch_, totals_, at_least_zero);
    write_notes(saved);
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
    saved.check_size(call);
    const T* scales = find_scales(saved.totals(batch_), grad);
    if (!find_gradients(call, {saved.data, scales, gradients.emissions, tables.by_job()})) {
      return false;
    }
    interrupts_.throw_if_pending();
    const GoldLabels given = problem_.gold;
    if (method_ == Method::kBinaryLoss || !(given.labels || given.sets)) return true;
    const Call<T> whole = with_all_labels(call);
    const Gold<T> gold(whole, given);
    if (!gold.labels_are_in_range()) return false;
    gold.subtract_gradient(scales, gradients.emissions, tables);
    return true;
  };
  T unused;
  return resume(saved, [&](Saved<T> room) { return forward({&unused, true, false}, room); }) &&
         run_backward(Choices::kAll, gradients, find);
}

template <class T>
bool Queries<T>::marginals(T* result, Saved<T> saved) {
  return run(saved.data ? Choices::kEitherLayout : Choices::kAll, [&](const Call<T>& call) {
    if (call.plan.algorithm == Algorithm::kChain || call.plan.tries_binary) {
      // The marginals are the gradient of the log-partition.
      T* planes = allocate<T>(workspace_, saved_size(call));
      const TableGradients<T> none(call, nullptr);
      return find_log_partitions(call, planes) &&
             find_gradients(call, {planes, find_scales(totals_, kOnes<T>), result, none.by_job()});
    }
    saved.check_size(call);
    const Marginals<T> wanted{result, nullptr, saved.data, saved.data != nullptr};
    if (!kernels_.tree.marginals.marginals(call, totals_, wanted)) return false;
    write_notes(saved);
    return true;
  });
}

template <class T>
bool Queries<T>::entropy(T* result, Saved<T> saved) {
  return run(Choices::kEitherLayout, [&](const Call<T>& call) {
    saved.check_size(call);
    T* planes = saved.data ? saved.data : allocate<T>(workspace_, saved_size(call));
    double* entropies = allocate<double>(workspace_, batch_);
    if (!kernels_.tree.marginals.marginals(call, totals_, {nullptr, nullptr, planes, false}) ||
        !kernels_.expectation.entropy(call, planes, entropies)) {
      return false;
    }
    write_notes(saved);
    for (Index sample = 0; sample < batch_; ++sample) {
      result[sample] = scale_for(totals_[sample], T(at_least_zero(entropies[sample])));
    }
    return true;
  });
}

template <class T>
bool Queries<T>::differentiate_expectation(Saved<const T> saved, Rewards<T> rewards,
                                           Values<const T> grad, Scores<T> gradients) {
  const auto find = [&](const Call<T>& call, TableGradients<T>& tables) {
    saved.check_size(call);
    const T* scales = find_scales(saved.totals(batch_), grad);
    return kernels_.expectation.gradients(
        call, rewards, {saved.data, scales, gradients.emissions, tables.by_job()});
  };
  return resume(saved, [&](Saved<T> room) { return marginals(nullptr, room); }) &&
         run_backward(Choices::kEitherLayout, gradients, find);
}

template <class T>
bool Queries<T>::marginals_backward(Saved<const T> saved, const T* grad, Scores<T> gradients) {
  return differentiate_expectation(saved, {grad, nullptr}, kOnes<T>, gradients);
}

template <class T>
bool Queries<T>::entropy_backward(Saved<const T> saved, const T* grad, Scores<T> gradients) {
  return differentiate_expectation(saved, {}, {grad, false, false}, gradients);
}

template <class T>
bool Queries<T>::pair_marginals(T* result) {
  return run(Choices::kLabelsInLanes, [&](const Call<T>& call) {
    T* of_nodes = allocate<T>(workspace_, emissions_size(call.structure));
    return kernels_.tree.marginals.marginals(call, totals_, {of_nodes, result, nullptr, false});
  });
}

// Finding the pair marginals again takes about as long as saving and loading them would.
template <class T>
bool Queries<T>::pair_marginals_backward(const T* grad, Scores<T> gradients) {
  const auto find = [&](const Call<T>& call, TableGradients<T>& tables) {
    T* planes = allocate<T>(workspace_, saved_size(call));
    T* pairs = allocate<T>(workspace_, emissions_size(call.structure) * call.structure.label_count);
    if (!kernels_.tree.marginals.marginals(call, totals_, {nullptr, pairs, planes, true}))
      return false;
    interrupts_.throw_if_pending();
    const PairRewards<T> rewards(call, pairs, grad);
    const Backward<T> backward{planes, find_scales(totals_, kOnes<T>), gradients.emissions,
                               tables.by_job()};
    if (!kernels_.expectation.gradients(call, rewards.of_nodes(), backward)) return false;
    rewards.add_to_tables(tables);
    return true;
  };
  return run_backward(Choices::kLabelsInLanes, gradients, find);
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
    T* beliefs = allocate<T>(workspace_, emissions_size(call.structure));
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
