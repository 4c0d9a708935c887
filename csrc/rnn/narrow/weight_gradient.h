// The gradients of the weights and the bias, summed over blocks of pixels.
#pragma once

#include "rnn/gemm.h"
#include "rnn/narrow/columns.h"

namespace fcl::FCL_TARGET::narrow {

// Each part of the batch has its own sums: recent ones in floats, and totals in doubles.
class WeightGradient {
 public:
  WeightGradient(const Layer& layer, const Gradients& gradients, Index parts, Workspace& workspace)
      : layer_(layer),
        gradients_(gradients),
        parts_(parts),
        channels_{gradients.weight_hh.data ? 0 : layer.hidden_channels,
                  layer.hidden_channels + (gradients.weight_ih.data ? layer.in_channels : 0)},
        bias_start_(round_up(kGates * layer.hidden_channels * layer.taps, kBlockFloats) *
                    channels_.size()),
        size_(bias_start_ + kGates * layer.hidden_channels * kLanes),
        sums_(allocate<Sums>(workspace, parts)) {
    for (Index part = 0; part < parts; ++part) {
      sums_[part] = {allocate<float>(workspace, size_), allocate<double>(workspace, size_),
                     allocate<float>(workspace, kBlockFloats * kBlockFloats), 0};
      __builtin_memset(sums_[part].recent, 0, size_ * sizeof(float));
    }
  }

  FCL_INLINE void add_to_bias(Index part, Index gate_channel, Floats values) const {
    float* sum = sums_[part].recent + bias_start_ + gate_channel * kLanes;
    store(sum, load(sum) + values);
  }

  // `frame` has a block for each channel, and `columns` for each of `rows` of (4C, taps).
  void add(Index part, const float* frame, const float* columns, Range rows, Index pixels) const {
    const Sums& sums = sums_[part];
    for (Index first = rows.begin; channels_.size() > 0 && first < rows.end;
         first += kBlockFloats) {
      const Index count = min(rows.end - first, kBlockFloats), vectors = ceil_div(count, kLanes);
      for (Index vector = 0; vector < vectors; ++vector) {
        const float* square = columns + (first - rows.begin + vector * kLanes) * kBlockFloats;
        float* const to = sums.transposed + vector * kLanes;
        read_columns({square, count - vector * kLanes, kBlockFloats, round_up(pixels, kLanes), 1},
                     [to](Index pixel, Floats values)
                         FCL_LAMBDA { store(to + pixel * kBlockFloats, values); });
      }
      multiply({frame + channels_.begin * kBlockFloats, kBlockFloats, sums.transposed, kBlockFloats,
                sums.recent + first * channels_.size(), channels_.size(), pixels, vectors, true});
    }
  }

  void end_block(Index part) const {
    Sums& sums = sums_[part];
    if (++sums.blocks % kRecentBlocks != 0) return;
    for (Index index = 0; index < size_; ++index) {
      sums.totals[index] =
          (sums.blocks > kRecentBlocks ? sums.totals[index] : 0) + sums.recent[index];
      sums.recent[index] = 0;
    }
  }

  void finish() const {
    float* const results = sums_[0].recent;
    for (Index part = 0; part < parts_; ++part) {
      const Sums sums = sums_[part];
      for (Index index = 0; part > 0 && index < size_; ++index)
        results[index] += sums.recent[index];
      for (Index index = 0; sums.blocks >= kRecentBlocks && index < size_; ++index)
        results[index] += sums.totals[index];
    }
    for_each_weight(layer_, gradients_.weight_hh, gradients_.weight_ih,
                    [&](Index gate, Index channel, Index tap, float& gradient) {
                      const Index row = gate * layer_.taps + tap, column = row % kBlockFloats;
                      gradient = results[(row - column) * channels_.size() +
                                         (channel - channels_.begin) * kBlockFloats + column];
                    });
    for (Index gate = 0; gradients_.bias.data && gate < gradients_.bias.size[0]; ++gate) {
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        total += results[bias_start_ + gate * kLanes + lane];
      gradients_.bias.data[gate * gradients_.bias.stride[0]] = total;
    }
  }

 private:
  static constexpr Index kRecentBlocks = 256;

  struct alignas(64) Sums {
    float* recent;   // (blocks of the rows, channels, one block), then (4C, lanes) for the bias.
    double* totals;  // Unset until the first recent sums are moved there.
    float* transposed;
    Index blocks;
  };

  const Layer& layer_;
  const Gradients& gradients_;
  const Index parts_;
  const Range channels_;  // Of the frame, whose weights want a gradient.
  const Index bias_start_, size_;
  Sums* const sums_;
};

}  // namespace fcl::FCL_TARGET::narrow
