// The loss, the marginals and the gradients for binary labels.
#pragma once

#include "crf/binary/binary.h"
#include "crf/math/extended.h"

namespace fcl::FCL_TARGET::crf {

class BinarySumProduct : Binary {
 public:
  explicit BinarySumProduct(const Call<float>& call)
      : Binary(call),
        weights_(allocate<float>(call.workspace, round_up(4 * nodes_, kLanes))),
        gaps_(allocate<float>(call.workspace, nodes_)) {
    for (Index node = 0; node < nodes_; ++node) {
      const float* scores = scores_ + 4 * node;
      const float gap = gaps_[node] = top_of(scores + 2);
      for (int at = 0; at < 4; ++at) {
        weights_[4 * node + at] = at < 2 ? scores[at] : scores[at] - gap;
      }
    }
    const Index size = round_up(4 * nodes_, kLanes);
    clear(weights_ + 4 * nodes_, size - 4 * nodes_);
    exponentiate(weights_, 1, size, size);
  }

  // Scalars that `forward` keeps. They fit in the general passes' two planes.
  Index saved_size() const { return blocks_ * nodes_ * (kSamples + 1); }

  // Fills `values` with the losses, or without labels the log-partitions, for a padded batch.
  bool forward(const Index* labels, double* values, float* saved) {
    labelled_ = labels;
    return for_each_block([&](Index block, Index job) {
      double* totals = values + block * kSamples;
      if (!read_labels(labels, block, job, totals) || !read_odds(block, job)) return false;
      float* kept = saved + block * nodes_ * (kSamples + 1);
      __builtin_memcpy(kept + nodes_ * kSamples, bits(job), nodes_ * sizeof(Samples));
      return sum_upward(job, totals, kept);
    });
  }

  // The marginals, less the labels that `forward` has saved.
  bool gradients(bool has_labels, const Backward<float>& backward) {
    labelled_ = has_labels;
    const float *saved = backward.saved, *scales = backward.scales;
    return for_each_block([&](Index block, Index job) {
      const float* kept = saved + block * nodes_ * (kSamples + 1);
      __builtin_memcpy(bits(job), kept + nodes_ * kSamples, nodes_ * sizeof(Samples));
      bits(job)[-1] = 0;
      downward(job, kept, scales + block * kSamples, backward.of_tables[job].totals);
      unpack_marginals(block, job, scales + block * kSamples, backward.of_emissions);
      return true;
    });
  }

 private:
  static FCL_INLINE MaskOf<Floats> is_set(Samples bits, int row) {
    using Word = std::uint32_t;
    const Vector<Word> bit = broadcast(Word(1) << row * kLanes) << lane_numbers<Word>();
    return (bit & bits) == bit;
  }

  // Collects the labels and starts each total. Returns false if a label is not 0 or 1.
  bool read_labels(const Index* labels, Index block, Index job, double* totals) const {
    const Index nodes = nodes_;
    Samples* given = bits(job);
    clear(given - 1, nodes + 1);
    Index unusual = 0;
    for (int lane = 0; lane < kSamples; ++lane) {
      const Index sample = sample_at(block, lane);
      totals[lane] =
          labels ? 0 : shifts_ + sum_of_tops(call_.scores.emissions + 2 * sample * nodes);
      for (Index node = 0; labels && node < nodes; ++node) {
        unusual |= labels[sample * nodes + node];
        given[node] |= Samples(labels[sample * nodes + node]) << lane;
      }
    }
    return !(unusual & ~Index(1));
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

  // Keeps, step by step, the weight of the less likely label, negated if that is label 1.
  bool sum_upward(Index job, double* totals, float* kept) const {
    float* beliefs = scratch(job);
    const Samples* given = bits(job);
    const bool labelled = labelled_;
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
    return !any(least < power_of_two(broadcast(kLeastSumExponent<float>)));
  }

  void downward(Index job, const float* kept, const float* scales, double* of_tables) const {
    float* marginals = scratch(job);
    const Samples* given = bits(job);
    const bool labelled = labelled_;
    for (int lane = 0; lane < 2 * kSamples; ++lane) {
      marginals[lane - 2 * kSamples] = lane < kSamples;
    }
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
      double* totals = of_tables + 4 * table_index(call_.structure, 0, step.node);
      unroll<4>([&](auto at) FCL_LAMBDA { totals[at] += across_lanes(sums[at], kSum)[0]; });
    }
  }

  void unpack_marginals(Index block, Index job, const float* scales, float* result) const {
    constexpr int kNodes = kLanes / 2;
    const Index nodes = nodes_, samples = samples_in(block);
    const Samples* given = bits(job);
    const bool labelled = labelled_;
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

  float* const weights_;  // A table per node, with the top of each row at 1.
  float* const gaps_;     // By node: the top of row 1, less that of row 0.
  bool labelled_ = false;
};

}  // namespace fcl::FCL_TARGET::crf
