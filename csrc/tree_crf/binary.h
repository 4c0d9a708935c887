// A quicker way for binary labels on one tree, as in hierarchical multi-label classification.
//
// A belief is then one number, the log-odds of label 1. That halves the memory and the
// exponentials, and a block's given labels are one word of bits per node. It covers only finite
// emissions, known labels and sums that do not underflow: for anything else it gives up, and the
// general passes take over.
#pragma once

#include "tree_crf/gradients.h"
#include "tree_crf/jobs.h"
#include "tree_crf/samples_in_lanes.h"

namespace fcl::FCL_TARGET::crf {

class Binary {
  static constexpr int kRows = kLanes < 16 ? 4 : 2;  // Independent vectors hide the latencies.
  static constexpr int kSamples = kRows * kLanes;
  using Rows = Floats[kRows];

 public:
  static bool suits(const Call<float>& call) {
    const Structure& structure = call.structure;
    return call.plan.samples_in_lanes && structure.label_count == 2 && !structure.mask &&
           !structure.num_labels && 2 * structure.batch >= kSamples;
  }

  // Scalars that `forward` keeps. They fit in the general passes' two planes.
  Index saved_size() const { return blocks_ * nodes_ * (kSamples + 1); }

  Binary(const Call<float>& call, bool sums)
      : call_(call),
        nodes_(call.structure.nodes),
        steps_(call.plan.steps),
        blocks_(ceil_div(call.structure.batch, kSamples)),
        jobs_(min(call.plan.jobs, blocks_)),
        // Node -1, the roots' parent, comes first, and transposing may run past the last.
        scratch_size_((nodes_ + 1 + kLanes) * 2 * kSamples),
        scratch_(allocate<float>(call.workspace, jobs_ * scratch_size_)),
        bits_(allocate<Samples>(call.workspace, jobs_ * (nodes_ + 1))),
        scores_(allocate<float>(call.workspace, 4 * nodes_)),
        weights_(allocate<float>(call.workspace, round_up(4 * nodes_, kLanes))),
        gaps_(allocate<float>(call.workspace, nodes_)) {
    prepare_tables(sums);
  }

  // Fills `values` with the losses or the log-partitions, for a padded batch.
  bool forward(double* values, float* saved) {
    return for_each_block([&](Index block, Index job) {
      double* totals = values + block * kSamples;
      if (!pack(block, job, totals)) return false;
      float* kept = saved + block * nodes_ * (kSamples + 1);
      __builtin_memcpy(kept + nodes_ * kSamples, bits(job), nodes_ * sizeof(Samples));
      return sum_upward(job, totals, kept);
    });
  }

  // The marginals less the given labels, times `scales`. `gradients` may be null.
  bool backward(const float* saved, const float* scales, float* result,
                const TableGradients<float>* gradients) {
    return for_each_block([&](Index block, Index job) {
      const float* kept = saved + block * nodes_ * (kSamples + 1);
      __builtin_memcpy(bits(job), kept + nodes_ * kSamples, nodes_ * sizeof(Samples));
      bits(job)[-1] = 0;
      downward(job, kept, scales + block * kSamples,
               gradients ? gradients->of_job(job).totals : nullptr);
      unpack_marginals(block, job, scales + block * kSamples, result);
      return true;
    });
  }

  bool decode(Index* labels) {
    return for_each_block([&](Index block, Index job) {
      if (!pack(block, job, nullptr) || !choose(job)) return false;
      const Samples* chosen = bits(job);
      for (Index lane = 0, nodes = nodes_; lane < samples_in(block); ++lane) {
        Index* row = labels + (block * kSamples + lane) * nodes;
        for (Index node = 0; node < nodes; ++node) row[node] = chosen[node] >> int(lane) & 1;
      }
      return true;
    });
  }

 private:
  // A shift that sets a table's rows further apart would swallow the other messages.
  static constexpr float kWidestGap = 64;

  template <class Body>
  static FCL_INLINE void each(const Body& body) {
    unroll<kRows>(body);
  }

  template <class Body>
  bool for_each_block(const Body& body) {
    for_each_by_job(blocks_, jobs_, [&](Index block, Index job) {
      if (__atomic_load_n(&usable_, __ATOMIC_RELAXED) && !body(block, job)) {
        __atomic_store_n(&usable_, false, __ATOMIC_RELAXED);
      }
    });
    return usable_;
  }

  Index samples_in(Index block) const {
    return min<Index>(kSamples, call_.structure.batch - block * kSamples);
  }

  // Two sets of rows a node: its emissions' and its messages' log-odds, or its two marginals.
  FCL_INLINE float* scratch(Index job) const {
    return scratch_ + job * scratch_size_ + 2 * kSamples;
  }
  FCL_INLINE Samples* bits(Index job) const { return bits_ + job * (nodes_ + 1) + 1; }

  static FCL_INLINE MaskOf<Floats> is_set(Samples bits, int row) {
    using Word = std::uint32_t;
    const Vector<Word> bit = broadcast(Word(1) << row * kLanes) << lane_numbers<Word>();
    return (bit & bits) == bit;
  }

  // Scores are relative to the top of row 0. A root's table has the start scores in both rows.
  void prepare_tables(bool sums) {
    const Structure& structure = call_.structure;
    const float zeros[2] = {}, *start = call_.scores.start;
    for (Index node = 0; node < nodes_; ++node) {
      const float* first = call_.scores.transitions + table_offset(structure, 0, node);
      const float* second = first + 2;
      if (structure.parents[node] < 0) {
        first = second = start ? start + (structure.start_per_node ? 2 * node : 0) : zeros;
      }
      const float table[4] = {first[0], first[1], second[0], second[1]};
      const float tops[2] = {max(table[0], table[1]), max(table[2], table[3])};
      gaps_[node] = tops[1] - tops[0];
      usable_ &=
          (__builtin_fabsf(gaps_[node]) <= kWidestGap) & !__builtin_isnan(table[0] + table[2]);
      shifts_ += tops[0];
      for (int at = 0; at < 4; ++at) {
        scores_[4 * node + at] = table[at] - tops[0];
        weights_[4 * node + at] = table[at] - tops[at / 2];
      }
    }
    const Index size = round_up(4 * nodes_, kLanes);
    clear(weights_ + 4 * nodes_, size - 4 * nodes_);
    if (sums) exponentiate(weights_, 1, size, size);
  }

  // Transposes the emissions' log-odds, collects the labels, and starts each total. Spare lanes
  // repeat the last sample.
  bool pack(Index block, Index job, double* totals) const {
    constexpr Index kPiece = 256;  // Nodes whose log-odds stay in the first cache.
    const Index nodes = nodes_, last = block * kSamples + samples_in(block) - 1;
    const Index* labels = call_.structure.labels;
    Samples* given = bits(job);
    clear(given - 1, nodes + 1);
    Index unusual = 0;
    for (int lane = 0; totals && lane < kSamples; ++lane) {
      const Index sample = min(block * kSamples + lane, last);
      totals[lane] =
          labels ? 0 : shifts_ + sum_of_tops(call_.scores.emissions + 2 * sample * nodes);
      for (Index node = 0; labels && node < nodes; ++node) {
        unusual |= labels[sample * nodes + node];
        given[node] |= Samples(labels[sample * nodes + node]) << lane;
      }
    }
    if (unusual & ~Index(1)) return false;

    Floats check{};  // Stays zero while all is finite.
    float odds[kLanes][kPiece] = {};
    for (Index first = 0; first < nodes; first += kPiece) {
      const Index count = min(kPiece, nodes - first);
      for (int row = 0; row < kRows; ++row) {
        for (int lane = 0; lane < kLanes; ++lane) {
          const Index sample = min(block * kSamples + row * kLanes + lane, last);
          const float* pairs = call_.scores.emissions + 2 * (sample * nodes + first);
          for (Index at = 0; at < count; ++at) odds[lane][at] = pairs[2 * at + 1] - pairs[2 * at];
        }
        for (Index at = 0; at < count; at += kLanes) {
          float* rows = scratch(job) + (first + at) * 2 * kSamples + row * kLanes;
          transpose_square([&](Index lane) FCL_LAMBDA { return odds[lane] + at; },
                           [&](Index node) FCL_LAMBDA { return rows + node * 2 * kSamples; });
          Floats sum{};
          unroll<kLanes>([&](auto lane) FCL_LAMBDA { sum += load(odds[lane] + at); });
          check += sum * 0;
        }
      }
    }
    return !any(check != 0);
  }

  double sum_of_tops(const float* pairs) const {
    double sums[4] = {};
    Index node = 0;
    for (; node + 4 <= nodes_; node += 4, pairs += 8) {
      for (int at = 0; at < 4; ++at) sums[at] += max(pairs[2 * at], pairs[2 * at + 1]);
    }
    for (; node < nodes_; ++node, pairs += 2) sums[0] += max(pairs[0], pairs[1]);
    return sums[0] + sums[1] + sums[2] + sums[3];
  }

  static FCL_INLINE void receive(const Step& step, float* beliefs, const Rows& messages) {
    float* above = beliefs + step.parent * 2 * kSamples + kSamples;
    const float* before = ((step.turn == 0) | (step.parent < 0)) ? kZeros : above;
    each([&](auto r)
             FCL_LAMBDA { store(above + r * kLanes, load(before + r * kLanes) + messages[r]); });
  }

  static FCL_INLINE const float* incoming(const Step& step, const float* own) {
    return step.wave == 0 ? kZeros : own + kSamples;
  }

  FCL_INLINE void prefetch_ahead(const Step* step, const float* beliefs) const {
    const Step& later = step[min<Index>(4, steps_ + nodes_ - step - 1)];
    prefetch(beliefs + later.node * 2 * kSamples, 2 * kSamples);
    prefetch(beliefs + later.parent * 2 * kSamples + kSamples, kSamples);
  }

  // Keeps, step by step, the weight of the less likely label, negated if that is label 1.
  bool sum_upward(Index job, double* totals, float* kept) const {
    float* beliefs = scratch(job);
    const Samples* given = bits(job);
    const bool labelled = call_.structure.labels;
    Floats least = broadcast(1.0f);
    for (const Step* step = steps_; step != steps_ + nodes_; ++step, kept += kSamples) {
      prefetch_ahead(step, beliefs);
      const float *own = beliefs + step->node * 2 * kSamples, *heard = incoming(*step, own);
      const float *table = weights_ + 4 * step->node, *scores = scores_ + 4 * step->node;
      Rows odds, lesser, given_0, given_1;
      each([&](auto r) FCL_LAMBDA {
        odds[r] = load(own + r * kLanes) + load(heard + r * kLanes);
        lesser[r] = min(odds[r], -odds[r]);
      });
      exponentials(lesser);
      each([&](auto r) FCL_LAMBDA {
        const auto one = odds[r] > 0;
        const Floats of_0 = one ? lesser[r] : 1, of_1 = one ? 1 : lesser[r];
        store(kept + r * kLanes, one ? lesser[r] : -lesser[r]);
        given_0[r] = of_0 * table[0] + of_1 * table[1];
        given_1[r] = of_0 * table[2] + of_1 * table[3];
        least = min(least, min(given_0[r], given_1[r]));
      });
      logarithms(given_0);
      logarithms(given_1);
      each([&](auto r) FCL_LAMBDA {
        // The emission counts against that of the given label, or else of the higher one, so that
        // a huge emission cancels exactly.
        const Floats emission = load(own + r * kLanes);
        const auto one = odds[r] > 0,
                   label = labelled ? is_set(given[step->node], r) : emission > 0;
        Floats term = (one ? emission : 0) - (label ? emission : 0);
        term += (one ? load(heard + r * kLanes) : 0) + given_0[r];
        if (labelled) {
          const auto pick = [&](int at) FCL_LAMBDA {
            return label ? broadcast(scores[at + 1]) : broadcast(scores[at]);
          };
          term -= is_set(given[step->parent], r) ? pick(2) : pick(0);
        }
        SamplesInLanes::add_to_totals(totals + r * kLanes, term);
        given_1[r] += gaps_[step->node] - given_0[r];
      });
      receive(*step, beliefs, given_1);
    }
    return !any(least < kLeastSum<float>);
  }

  void downward(Index job, const float* kept, const float* scales, double* of_tables) const {
    float* marginals = scratch(job);
    const Samples* given = bits(job);
    const bool labelled = call_.structure.labels;
    for (int lane = 0; lane < 2 * kSamples; ++lane)
      marginals[lane - 2 * kSamples] = lane < kSamples;
    for (Index index = nodes_ - 1; index >= 0; --index) {
      const Step &step = steps_[index], &later = steps_[max<Index>(index - 4, 0)];
      prefetch(marginals + later.node * 2 * kSamples, 2 * kSamples);
      prefetch(marginals + later.parent * 2 * kSamples, 2 * kSamples);
      const float *table = weights_ + 4 * step.node,
                  *above = marginals + step.parent * 2 * kSamples;
      float* own = marginals + step.node * 2 * kSamples;
      Floats sums[4] = {};
      each([&](auto r) FCL_LAMBDA {
        const Floats lesser = load(kept + index * kSamples + r * kLanes);
        const auto negated = MaskOf<Floats>(lesser) < 0;
        const Floats weights[2] = {negated ? 1 : lesser, negated ? -lesser : 1};
        const Floats scale = load(scales + r * kLanes);
        const auto label = is_set(given[step.node], r),
                   parent_label = is_set(given[step.parent], r);
        Floats shares[2] = {};
        unroll<2>([&](auto parent) FCL_LAMBDA {
          const Floats terms[2] = {weights[0] * table[2 * parent],
                                   weights[1] * table[2 * parent + 1]};
          const Floats ratio = load(above + parent * kSamples + r * kLanes) / (terms[0] + terms[1]);
          const Floats gold =
              labelled ? ((parent ? parent_label : ~parent_label) ? scale : 0) : Floats{};
          unroll<2>([&](auto child) FCL_LAMBDA {
            const Floats pair = ratio * terms[child];
            shares[child] += pair;
            sums[2 * parent + child] += pair * scale - ((child ? label : ~label) ? gold : 0);
          });
        });
        const Floats factor = 1 / (shares[0] + shares[1]);
        unroll<2>([&](auto k)
                      FCL_LAMBDA { store(own + k * kSamples + r * kLanes, shares[k] * factor); });
      });
      if (!of_tables || step.parent < 0) continue;
      double* totals = of_tables + table_offset(call_.structure, 0, step.node);
      unroll<4>([&](auto at) FCL_LAMBDA { totals[at] += across_lanes(sums[at], kSum)[0]; });
    }
  }

  void unpack_marginals(Index block, Index job, const float* scales, float* result) const {
    constexpr int kNodes = kLanes / 2;
    const Index nodes = nodes_, samples = samples_in(block);
    const Samples* given = bits(job);
    const bool labelled = call_.structure.labels;
    for (Index first = 0; first < nodes; first += kNodes) {
      for (int row = 0; row * kLanes < samples; ++row) {
        Floats square[kLanes];
        unroll<kLanes>([&](auto at) FCL_LAMBDA {
          const Index node = min(first + at / 2, nodes - 1);
          Floats values = load(scratch(job) + (2 * node + at % 2) * kSamples + row * kLanes);
          const Samples gold = !labelled ? 0 : at % 2 ? given[node] : ~given[node];
          values -= is_set(gold, row) ? broadcast(1.0f) : 0;
          square[at] = values * load(scales + row * kLanes);
        });
        transpose(square);
        float* destination = result + 2 * ((block * kSamples + row * kLanes) * nodes + first);
        for (Index lane = 0; lane < min<Index>(kLanes, samples - row * kLanes); ++lane) {
          store_first(destination + 2 * lane * nodes, square[lane], 2 * (nodes - first));
        }
      }
    }
  }

  // Both passes of maxima. Leaves the best labels in `bits`.
  bool choose(Index job) const {
    float* beliefs = scratch(job);
    Floats check{};
    for (const Step* step = steps_; step != steps_ + nodes_; ++step) {
      prefetch_ahead(step, beliefs);
      float* own = beliefs + step->node * 2 * kSamples;
      const float *heard = incoming(*step, own), *table = scores_ + 4 * step->node;
      Rows messages;
      MaskOf<Floats> ones[2] = {};  // By the parent's label, with a bit per row.
      each([&](auto r) FCL_LAMBDA {
        const Floats odds = load(own + r * kLanes) + load(heard + r * kLanes);
        Floats best[2];
        unroll<2>([&](auto parent) FCL_LAMBDA {
          const Floats of_0 = min(-odds, Floats{}) + table[2 * parent];
          const Floats of_1 = min(odds, Floats{}) + table[2 * parent + 1];
          best[parent] = max(of_0, of_1);
          ones[parent] |= (of_1 > of_0) & std::int32_t(1 << r * kLanes);
        });
        messages[r] = best[1] - best[0];
        check += odds * 0;
      });
      receive(*step, beliefs, messages);
      unroll<2>([&](auto parent) FCL_LAMBDA {
        const auto placed = Vector<Samples>(ones[parent]) << lane_numbers<Samples>();
        const Samples word = across_lanes(placed, kSum)[0];
        __builtin_memcpy(own + parent, &word, sizeof(word));
      });
    }
    Samples* chosen = bits(job);
    for (const Step* step = steps_ + nodes_; step != steps_;) {
      --step;
      Samples ones[2];
      __builtin_memcpy(ones, beliefs + step->node * 2 * kSamples, sizeof(ones));
      chosen[step->node] = (ones[0] & ~chosen[step->parent]) | (ones[1] & chosen[step->parent]);
    }
    return !any(check != 0);
  }

  static constexpr float kZeros[kSamples] = {};

  const Call<float>& call_;
  const Index nodes_;
  const Step* const steps_;
  const Index blocks_, jobs_, scratch_size_;
  float* const scratch_;
  Samples* const bits_;
  float *const scores_, *const weights_, *const gaps_;  // By node: 4, 4 and 1.
  double shifts_ = 0;
  bool usable_ = true;
};

}  // namespace fcl::FCL_TARGET::crf
