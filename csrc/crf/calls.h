// Each call as a sequence of passes, which a block goes through while it is in cache.
#pragma once

#include "crf/backtrack.h"
#include "crf/downward.h"
#include "crf/gold.h"
#include "crf/rewards.h"
#include "crf/upward.h"

namespace fcl::FCL_TARGET::crf {

// An impossible sample adds to no gradient, and NaN spreads over its own sample.
template <class T>
T scale_for(double value, T scale) {
  return __builtin_isfinite(value) ? scale : __builtin_isinf(value) ? 0 : kNaN<T>;
}

template <class T>
Messages<const T> read_only(const Messages<T>& messages) {
  return {messages.weights, messages.sums, messages.least, messages.clamp};
}

// The functions return false if a tree or a label is not valid.
template <class Layout>
class Calls {
  using T = typename Layout::Scalar;

 public:
  explicit Calls(const Call<T>& call)
      : call_(call), plan_(call.plan), all_{0, call.structure.batch} {}

  // The loss is the log-partition less that of the labellings which agree with the given labels.
  // Where all are known, there is only one.
  bool forward(double* values, T* saved) const {
    const GivenLabels labels(call_);
    if (labels.worst(all_) == Labels::kOutOfRange) return false;
    auto* upward = make_upward<SumProduct>();
    const Plane<T> weights(call_, saved), sums = saved ? Plane<T>(call_, saved, 1) : Plane<T>();
    double* golds = allocate<double>(call_.workspace, all_.size());
    return for_each_block(call_, [&](const Block& block, Index job) {
      T* plane = weights.of(block, job);
      if (labels.worst(block.samples) == Labels::kSomeUnknown) {
        run_upward(block, upward, job, {plane, nullptr, kLeastSum<T>, true}, golds);
      }
      run_upward(block, upward, job, {plane, sums.of(block, job)}, values);
      if (!call_.structure.labels) return;
      labels.for_each_known(block.samples, [&](const auto& gold, Index sample) {
        golds[sample] = gold.score(call_.scores);
      });
      for (Index sample = block.samples.begin; sample < block.samples.end; ++sample) {
        double& value = values[sample];
        value = __builtin_isinf(value) ? kInfinity<double> : value - golds[sample];
      }
    });
  }

  // Overwrites `scales`, which multiply the gradients of the samples' values.
  bool backward(const T* saved, T* scales, T* of_emissions, const TableGradients<T>& tables) const {
    const GivenLabels labels(call_);
    const Labels worst = labels.worst(all_);
    if (worst == Labels::kOutOfRange) return false;
    auto* downward = make_jobs<Downward<Layout>>(
        call_, [&](Index job) { return Downward<Layout>(call_, tables.of_job(job)); });
    const Plane<const T> weights(call_, saved), sums(call_, saved, 1);
    const Plane<T> marginals = plane_for_marginals(nullptr);
    const Clamped* clamped = worst == Labels::kKnown ? nullptr
                                                     : new (allocate<Clamped>(call_.workspace, 1))
                                                           Clamped(*this);
    return for_each_block(call_, [&](const Block& block, Index job) {
      tables.begin_block(block);
      run_pass(plan_, block, downward, job,
               Messages<const T>{weights.of(block, job), sums.of(block, job)}, scales,
               marginals.of(block, job), of_emissions);
      labels.for_each_known(block.samples, [&](const auto& gold, Index sample) {
        gold.add_gradient(-std::exchange(scales[sample], 0), of_emissions, tables.of_job(job));
      });
      if (labels.worst(block.samples) == Labels::kKnown) return;

      const Messages<T> messages{clamped->weights.of(block, job), clamped->sums.of(block, job),
                                 kLeastSum<T>, true};
      run_upward(block, clamped->upward, job, messages, clamped->totals);
      for (Index at = block.samples.begin; at < block.samples.end; ++at) scales[at] = -scales[at];
      run_pass(plan_, block, downward, job, read_only(messages), scales, marginals.of(block, job),
               clamped->of_emissions);
      const Index size = sample_size();
      for (Index at = block.samples.begin * size; at < block.samples.end * size; ++at) {
        of_emissions[at] += clamped->of_emissions[at];
      }
    });
  }

  bool marginals(T* result, T* saved) const {
    auto* upward = make_upward<SumProduct>();
    auto* downward =
        make_jobs<Downward<Layout>>(call_, [&](Index) { return Downward<Layout>(call_, {}); });
    const Plane<T> weights(call_, saved), sums(call_, saved, 1);
    const Plane<T> marginals = plane_for_marginals(saved);
    double* totals = allocate<double>(call_.workspace, all_.size());
    T* scales = allocate_zeros<T>(call_.workspace, padded_batch(call_));
    return for_each_block(call_, [&](const Block& block, Index job) {
      const Messages<T> messages{weights.of(block, job), sums.of(block, job),
                                 saved ? kLeastSumForRewards<T> : kLeastSum<T>};
      run_upward(block, upward, job, messages, totals);
      for (Index sample = block.samples.begin; sample < block.samples.end; ++sample) {
        scales[sample] = scale_for(totals[sample], T(1));
      }
      run_pass(plan_, block, downward, job, read_only(messages), scales, marginals.of(block, job),
               result);
    });
  }

  bool marginals_backward(const T* saved, const T* grad_marginals, T* of_emissions,
                          const TableGradients<T>& tables) const {
    auto* upward = make_jobs<RewardsUpward<Layout>>(
        call_, [&](Index) { return RewardsUpward<Layout>(call_, grad_marginals); });
    auto* downward = make_jobs<RewardsDownward<Layout>>(
        call_, [&](Index job) { return RewardsDownward<Layout>(call_, tables.of_job(job)); });
    const Plane<const T> weights(call_, saved), sums(call_, saved, 1), marginals(call_, saved, 2);
    const Plane<T> rewards(call_), expected(call_);
    return for_each_block(call_, [&](const Block& block, Index job) {
      const RewardPlanes<T> planes{
          {weights.of(block, job), sums.of(block, job), kLeastSumForRewards<T>},
          marginals.of(block, job),
          rewards.of(block, job),
          expected.of(block, job)};
      run_pass(plan_, block, upward, job, planes);
      tables.begin_block(block);
      run_pass(plan_, block, downward, job, planes, of_emissions);
    });
  }

  bool decode(Index* labels) const {
    const Structure& structure = call_.structure;
    auto* upward = make_upward<MaxSum>();
    auto* backtrack = make_jobs<Backtrack<Layout>>(
        call_, [&](Index) { return Backtrack<Layout>(call_, labels); });
    const Plane<T> beliefs(call_);
    double* totals = allocate<double>(call_.workspace, all_.size());
    const auto give_none = [&](Range samples) {
      __builtin_memset(labels + samples.begin * structure.nodes, -1,
                       samples.size() * structure.nodes * sizeof(Index));
    };
    return for_each_block(call_, [&](const Block& block, Index job) {
      run_upward(block, upward, job, {beliefs.of(block, job), nullptr}, totals);
      if (structure.own_trees && structure.mask) give_none(block.samples);
      run_pass(plan_, block, backtrack, job, beliefs.of(block, job));
      for (Index sample = block.samples.begin; sample < block.samples.end; ++sample) {
        if (!__builtin_isfinite(totals[sample])) give_none({sample, sample + 1});
      }
    });
  }

 private:
  // What the gradient of the samples with unknown labels needs besides.
  struct Clamped {
    explicit Clamped(const Calls& calls)
        : upward(calls.template make_upward<SumProduct>()),
          weights(calls.call_),
          sums(calls.call_),
          totals(allocate<double>(calls.call_.workspace, calls.all_.size())),
          of_emissions(
              allocate<T>(calls.call_.workspace, calls.all_.size() * calls.sample_size())) {}

    Upward<Layout, SumProduct>* upward;
    Plane<T> weights, sums;
    double* totals;
    T* of_emissions;
  };

  Index sample_size() const { return call_.structure.nodes * call_.structure.label_count; }

  // With one sample a row, children can read their parent's marginals from the result.
  Plane<T> plane_for_marginals(T* saved) const {
    return saved || Layout::kSamples > 1 ? Plane<T>(call_, saved, 2) : Plane<T>();
  }

  template <class Semiring>
  Upward<Layout, Semiring>* make_upward() const {
    using Job = Upward<Layout, Semiring>;
    return make_jobs<Job>(call_, [&](Index) { return Job(call_); });
  }

  // Sets each sample's total: for sums its log-partition, and NaN if a score is NaN or +inf.
  template <class Job>
  void run_upward(const Block& block, Job* jobs, Index job, const Messages<T>& messages,
                  double* totals) const {
    const Range used = plan_.cuts ? Range{0, plan_.jobs} : Range{job, job + 1};
    for (Index at = used.begin; at < used.end; ++at) {
      clear(jobs[at].totals, block.rows.size() * Layout::kSamples);
    }
    run_pass(plan_, block, jobs, job, messages);
    for (Index index = 0; index < block.samples.size(); ++index) {
      double total = 0;
      for (Index at = used.begin; at < used.end; ++at) total += jobs[at].totals[index];
      totals[block.samples.begin + index] = total == kInfinity<double> ? kNaN<double> : total;
    }
  }

  const Call<T>& call_;
  const Plan& plan_;
  const Range all_;  // The samples.
};

}  // namespace fcl::FCL_TARGET::crf
