// How much rounding error a recurrent layer can bear in its gates' sums. See conv::Tolerance.
// The constants were calibrated against float64 by the tests of hard values.
#pragma once

#include "conv/accuracy.h"
#include "rnn/steps.h"

namespace fcl::FCL_TARGET::rnn {

class ErrorBudget {
 public:
  // Reads the weights, unless they are known or no plan needs them.
  ErrorBudget(const Layer& layer, bool is_needed, const conv::Resources& resources) {
    if (!is_needed) return;
    for (const Source source : {kHidden, kInput}) {
      conv::RowNorms& norms = resources.weights.norms[source];
      const View<const float, 3>& weight = layer.weight[source];
      if (weight.data == nullptr) continue;
      if (norms.largest < 0) norms = conv::measure_rows(weight, 1, resources.threads);
      gain_[source] = norms.largest / __builtin_sqrtf(weight.size[1]);
      if (norms.largest == __builtin_inff()) is_finite_ = false;
    }
    // Strong recurrent weights magnify each step's errors in the steps after it.
    const float strength = resources.weights.norms[kHidden].typical / kStableNorm;
    feedback_ = max(strength * strength * strength * strength, 1.0f);
    hidden_sums_ = resources.weights.norms[kHidden].largest * kUsualHidden;
  }

  conv::Tolerance tolerance(const float* sensitivity) const {
    return {kAbsolute,
            conv::kHarmlessGrowth * kUsualContrast,
            {gain_[kHidden], gain_[kInput]},
            sensitivity};
  }

  // What to plan for before any value is seen.
  double first_growth() const {
    if (!is_finite_) return 0;
    return min(conv::kMaxGrowth,
               max<double>(kAbsolute / (feedback_ * hidden_sums_), conv::kHarmlessGrowth));
  }

  // For the backward pass, whose errors the recurrence magnifies in the same way.
  double backward_growth(float sensitivity) const {
    return is_finite_ ? max(conv::kMaxGrowth / __builtin_sqrtf(sensitivity), conv::kHarmlessGrowth)
                      : 0;
  }

  // A large c shows a long memory, in which the errors of many steps add up. A GRU's state is an
  // average of its past, so its errors do not.
  float sensitivity(const Layer& layer, const Maps& carry, Index slot) const {
    if (kCells[layer.cell.cell].carries_hidden) return feedback_;
    const Index samples = min<Index>(carry.positions, 13);
    Floats squares{};
    for (Index row = 0; row < carry.rows(); ++row) {
      for (Index sample = 0; sample < samples; ++sample) {
        const Floats values =
            load(carry.at(slot, row, (2 * sample + 1) * carry.positions / (2 * samples)));
        squares += values == values ? values * values : Floats{};
      }
    }
    const float mean_square = sum_of_lanes(squares) / (samples * carry.channels);
    return feedback_ * max(mean_square / (kUsualCell * kUsualCell), 1.0f);
  }

 private:
  // Keeps hidden values within 2e-4, with each source at its limit.
  static constexpr float kAbsolute = 300;
  // Of ordinary values: the ratio of a patch's largest pixel to the largest that any output sees.
  static constexpr float kUsualContrast = 2;
  // The largest root mean squares of h and c in a layer with ordinary weights and a short memory.
  static constexpr float kUsualHidden = 0.4f, kUsualCell = 1;
  // The norm of a gate's recurrent weights up to which errors fade.
  static constexpr float kStableNorm = 1.5f;

  float gain_[conv::kSources] = {}, feedback_ = 1, hidden_sums_ = 0;
  bool is_finite_ = true;
};

}  // namespace fcl::FCL_TARGET::rnn
