// How much rounding error a recurrent layer can bear in its gates' sums. See conv::Tolerance.
//
// The recurrence magnifies errors in two ways: strong recurrent weights feed them back, and a long
// memory adds up those of many steps. The constants come from comparisons with float64, of the kind
// that tests/ops/rnn/test_cpu_hard_values.py makes.
#pragma once

#include "conv/accuracy.h"
#include "rnn/steps.h"
#include "simd/exponential.h"

namespace fcl::FCL_TARGET::rnn {

class ErrorBudget {
 public:
  // Reads the weights, unless their norms are known or no plan needs them. Unread, they allow the
  // backward pass only harmless tiles.
  ErrorBudget(const Layer& layer, bool is_needed, const conv::Resources& resources)
      : cell_(kCells[layer.cell.cell]),
        harmless_(conv::harmless_growth(layer.sizes.hidden_channels + layer.sizes.in_channels)) {
    if (!is_needed) return;
    max_growth_ = conv::kMaxGrowth;
    conv::RowNorms* const norms = resources.weights.norms;
    for (const Source source : {kHidden, kInput}) {
      const View<const float, 3>& weight = layer.weight[source];
      if (weight.data == nullptr) continue;
      if (norms[source].largest < 0)
        norms[source] = conv::measure_rows(weight, 1, resources.threads);
      gain_[source] = norms[source].largest / __builtin_sqrtf(weight.size[1]);
      if (norms[source].largest == __builtin_inff()) is_finite_ = false;
    }
    const float strength = norms[kHidden].typical / kStableNorm;
    feedback_ = max(strength * strength * strength * strength, 1.0f);
    hidden_sums_ = norms[kHidden].largest * kUsualHidden;
    max_growth_ = min(kGrowthTimesMemory / memory_of_bias(layer), max_growth_);
  }

  conv::Tolerance tolerance(const float* sensitivity, float largest) const {
    const float growth = cell_.carries_hidden && largest > kLargeHidden * feedback_ ? 1 : harmless_;
    return {kAbsolute, growth, kUsualContrast, {gain_[kHidden], gain_[kInput]}, sensitivity};
  }

  // What to plan for before any value is seen.
  double first_growth() const { return limit(kAbsolute / (feedback_ * hidden_sums_)); }

  double backward_growth(float sensitivity) const {
    return limit(conv::kMaxGrowth / __builtin_sqrtf(sensitivity));
  }

  // How much one slot magnifies errors. A large c shows a long memory, whatever caused it.
  // A large h that is carried on multiplies the error of the gate that lets it through.
  float sensitivity(const Maps& hidden, const Maps& carry, Index slot) const {
    if (cell_.carries_hidden) {
      float peak = 0;
      const float* const norms = hidden.norms(slot);
      for (Index pixel = 0; pixel < hidden.positions; ++pixel) peak = max(norms[pixel], peak);
      return feedback_ * max(peak / __builtin_sqrtf(hidden.channels), 1.0f);
    }
    const Index samples = min<Index>(carry.positions, 13);  // A prime, so no column is favoured.
    Floats squares{};
    for (Index sample = 0; sample < samples; ++sample) {
      const Index position = (2 * sample + 1) * carry.positions / (2 * samples);
      for (Index row = 0; row < carry.rows(); ++row) {
        const Floats values = load(carry.at(slot, row, position));
        squares += values == values ? values * values : Floats{};
      }
    }
    const float mean_square = sum_of_lanes(squares) / (samples * carry.channels);
    return feedback_ * max(mean_square / (kUsualCell * kUsualCell), 1.0f);
  }

 private:
  // Keeps hidden values within 2e-4, with each source at its limit.
  static constexpr float kAbsolute = 300;
  // Of ordinary values: a patch's largest pixel, over the largest that its quietest output sees.
  static constexpr float kUsualContrast = 2;
  // The largest root mean squares of h and c in a layer with ordinary weights and a short memory.
  static constexpr float kUsualHidden = 0.4f, kUsualCell = 0.8f;
  // An h this large multiplies its gates' errors so much that no tile is harmless for large sums.
  static constexpr float kLargeHidden = 16;
  // The norm of a gate's recurrent weights up to which errors fade. Past it they grow with its
  // fourth power over a few dozen steps.
  static constexpr float kStableNorm = 1.65f;
  // Errors grow about in proportion to the memory, and the largest tile can bear five steps of it.
  static constexpr float kGrowthTimesMemory = 5 * conv::kMaxGrowth;

  double limit(float growth) const {
    return is_finite_ ? max(min(growth, max_growth_), harmless_) : 0;
  }

  // The steps for which the forget gate's bias alone would hold a value. It tells of a long memory
  // before c can, and the errors of the first steps are the ones that are magnified most.
  float memory_of_bias(const Layer& layer) const {
    if (cell_.forget_gate < 0 || layer.bias.data == nullptr) return 1;
    const Index channels = layer.sizes.hidden_channels, stride = layer.bias.stride[0];
    const float* const bias =
        layer.bias.data + layer.cell.position[cell_.forget_gate] * channels * stride;
    Floats odds{};
    for (Index first = 0; first < channels; first += kLanes) {
      const auto [scale, even, odd] =
          split_exp<1>(load_lanes(bias + first * stride, channels - first, stride));
      odds += scale * (even + odd) / (even - odd);
    }
    return 1 + sum_of_lanes(odds) / round_up(channels, kLanes);
  }

  const CellTraits& cell_;
  const float harmless_;
  float gain_[conv::kSources] = {}, feedback_ = 1, hidden_sums_ = 0, max_growth_ = 0;
  bool is_finite_ = true;
};

}  // namespace fcl::FCL_TARGET::rnn
