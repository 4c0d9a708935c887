// The forward pass. For each step and each wave of tiles: transform the frame; then, for each block
// of tiles and plane of channels, multiply, transform back and update the state while in cache.
#pragma once

#include "convlstm/gates.h"
#include "convlstm/kernels.h"
#include "convlstm/weights.h"

namespace fcl::FCL_TARGET {

struct WeightNorms {
  float hidden, input;
};

class Forward {
 public:
  Forward(const Layer& layer, const Plan& plan, const Results& results, Workspace& workspace)
      : layer_(layer),
        plan_(plan),
        results_(results),
        engine_(layer, plan, workspace),
        planes_(engine_.hidden_planes),
        input_(workspace, layer.batch, engine_.input_planes, layer.pixels),
        convolved_(workspace, layer.convolved_input.data ? layer.batch : 0, kGates * planes_,
                   layer.pixels),
        hidden_(workspace, 2 * layer.batch, planes_, layer.pixels),
        cell_(workspace, layer.batch, planes_, layer.pixels),
        current_(allocate<Index>(workspace, layer.batch)),
        frame_(workspace, plan, plan.wave_rows, engine_.frame_channels, plan.chunk),
        weights_(engine_, workspace, false, kGates * planes_),
        to_outputs_(Transform::of<&Winograd::output, Direction::kFromPoints>(layer, plan)) {}

  // Returns the exposure. If that exceeds the plan's limit, it has stopped early.
  double run(WeightNorms norms) {
    for (Index sample = 0; sample < layer_.batch; ++sample) current_[sample] = 2 * sample;
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      hidden_.read(current_[sample], pixels, frame_of(layer_.h_0, sample));
      cell_.read(sample, pixels, frame_of(layer_.c_0, sample));
    });
    for (Index turn = 0; turn < layer_.steps; ++turn) {
      const Index step = engine_.step_at(turn), waves = engine_.begin_step(step);
      const bool skip_hidden = turn == 0 && !layer_.h_0.data && layer_.in_channels > 0;
      read_input(step);
      for (Index wave = 0; wave < waves; ++wave) {
        transform_frame(wave, skip_hidden ? planes_ : 0);
        if (exposure(norms) > plan_.exposure_limit) return exposure(norms);
        multiply_and_update(step, wave, skip_hidden ? planes_ : 0);
      }
      for (Index sample = 0; sample < layer_.batch; ++sample) {
        current_[sample] ^= engine_.has_frame(step, sample);
      }
      write_output(step);
    }
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      hidden_.write(current_[sample], pixels, frame_of(results_.h_n, sample));
      cell_.write(sample, pixels, frame_of(results_.c_n, sample));
    });
    return exposure(norms);
  }

 private:
  double exposure(WeightNorms norms) const {
    // The floor catches values that overflow in the transform although their weights are zero.
    const auto exposure_of = [](const Peak& peak, double norm) {
      return peak.value() == 0 ? 0 : peak.value() * (norm + 1e-20);
    };
    Peak hidden, input;
    for (Index worker = 0; worker < plan_.threads; ++worker) {
      hidden.include(Floats(engine_.scratch(worker).hidden_peak.bits));
      input.include(Floats(engine_.scratch(worker).input_peak.bits));
    }
    if (max(norms.hidden, norms.input) == __builtin_inff()) return __builtin_inf();
    // Strong recurrent weights also magnify each step's errors in the steps after it.
    const double gain = norms.hidden / 1.5,
                 feedback = min(max(gain * gain * gain * gain, 1.0), 30.0);
    return exposure_of(hidden, norms.hidden * feedback) + exposure_of(input, norms.input);
  }

  void read_input(Index step) {
    if (!layer_.input.data && !layer_.convolved_input.data) return;
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      if (!engine_.has_frame(step, sample)) return;
      if (layer_.input.data)
        return input_.read(sample, pixels, frame_of(layer_.input, step, sample));
      const auto frame = frame_of(layer_.convolved_input, step, sample);
      for (int gate = 0; gate < kGates; ++gate) {
        convolved_.read(sample, pixels, frame.part(layer_.gates.position[gate], kGates),
                        gate * planes_);
      }
    });
  }

  void write_output(Index step) {
    if (!results_.output.data) return;
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      const auto frame = frame_of(results_.output, step, sample);
      if (!engine_.has_frame(step, sample)) return clear_frame(frame, pixels);
      hidden_.write(current_[sample], pixels, frame);
    });
  }

  void transform_frame(Index wave, Index first_plane) {
    const Range planes{first_plane, planes_ + engine_.input_planes};
    const auto hidden_of = [&](Index sample) { return hidden_.at(current_[sample], 0); };
    engine_.for_each_share(wave, [&](Index, const Run& run, Index part, Index parts, Index worker) {
      engine_.transform_frame(run.tiles, nth_part(planes, part, parts), hidden_of, input_, frame_,
                              run.first, worker);
    });
  }

  void multiply_and_update(Index step, Index wave, Index first_plane) {
    weights_.prepare();
    engine_.for_each_product(wave, {0, planes_}, [&](const Run& run, Index plane, Index worker) {
      weights_.multiply(frame_, run.first, run.tiles.size(), plane, first_plane * kLanes, worker);
      with_gates(layer_.gates, layer_.peephole.data != nullptr, [&](const auto& gates) {
        update_state(gates, step, run.tiles, plane, engine_.scratch(worker));
      });
    });
  }

  template <class SomeGates>
  void update_state(const SomeGates gates, Index step, Range tiles, Index plane,
                    const Scratch& scratch) const {
    Floats bias[kGates] = {};
    for (int gate = 0; layer_.bias.data && gate < kGates; ++gate) {
      const Index channel = layer_.gates.position[gate] * layer_.hidden_channels + plane * kLanes;
      bias[gate] = load_lanes(layer_.bias.data + channel * layer_.bias.stride[0],
                              layer_.hidden_channels - plane * kLanes, layer_.bias.stride[0]);
    }
    const Index gate_stride = planes_ * cell_.stride();
    engine_.tiling.for_each_tile(tiles, [&](Index number, const Tile& tile) FCL_LAMBDA {
      float* outputs = scratch.sums + (number - tiles.begin) * kBlockFloats;
      PointsAhead next_sums(address_of(outputs, kBlockFloats), engine_.sums_stride, plan_.points);
      if (!to_outputs_.is_identity()) {
        to_outputs_({outputs, engine_.sums_stride}, {scratch.elements, kBlockFloats}, kGates,
                    scratch.transform);
        outputs = scratch.elements;
      }
      const Index sample = engine_.sample_of(tile);
      float* const cells = cell_.at(sample, plane);
      float* const hiddens = hidden_.at(current_[sample] ^ 1, plane);
      float* const saved =
          results_.saved ? results_.saved + engine_.saved_offset(step, sample, plane) : nullptr;
      const float* const convolved =
          layer_.convolved_input.data ? convolved_.at(sample, plane) : nullptr;
      engine_.tiling.for_each_output(tile, [&](Index output, Index pixel) FCL_LAMBDA {
        unroll<2>([&](auto) FCL_LAMBDA { next_sums.fetch<kBlockLines>(); });
        prefetch<Cache::kL1>(address_of(cells, (pixel + kPixelsAhead) * kLanes));
        prefetch<Cache::kL1>(address_of(hiddens, (pixel + kPixelsAhead) * kLanes));
        if (saved)
          prefetch<Cache::kL2, kRecordLines>(
              address_of(saved, (pixel + kPixelsAhead) * kRecordFloats));
        Floats values[kGates], peepholes[kPeepholes] = {};
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          values[gate] = load(outputs + output * kBlockFloats + gate * kLanes) + bias[gate];
          if (convolved) values[gate] += load(convolved + gate * gate_stride + pixel * kLanes);
        });
        if (gates.has_peepholes()) engine_.load_peepholes(plane, pixel, peepholes);
        Floats cell = load(cells + pixel * kLanes);
        gates.update_cell(values, cell, peepholes);
        store(cells + pixel * kLanes, cell);
        store(hiddens + pixel * kLanes, values[kOutputGate]);
        if (saved) {
          float* record = saved + pixel * kRecordFloats;
          unroll<kGates>([&](auto gate)
                             FCL_LAMBDA { store(record + gate * kLanes, values[gate]); });
          store(record + kGates * kLanes, cell);
        }
      });
      // In a loop of its own, the cell's activation does not wait for the gates' long latencies.
      engine_.tiling.for_each_output(tile, [&](Index, Index pixel) FCL_LAMBDA {
        float* hidden = hiddens + pixel * kLanes;
        store(hidden, gates.hidden(load(hidden), load(cells + pixel * kLanes)));
      });
    });
  }

  const Layer& layer_;
  const Plan& plan_;
  const Results& results_;
  Engine engine_;
  const Index planes_;
  const Planes input_, convolved_;
  const Planes hidden_;  // Two for each sample, since tiles read their neighbours' old state.
  const Planes cell_;
  Index* const current_;  // For each sample, which entry of hidden_ is up to date.
  const PointMatrices frame_;
  Weights weights_;
  const Transform to_outputs_;
};

// Starts on the fastest plan, and starts again on a safer one if the values prove too large for it.
inline Outcome forward(const Layer& layer, const Results& results, Index threads) {
  WeightNorms norms{};
  if (layer.taps > 1)
    norms = {largest_norm(layer.weight_hh, threads), largest_norm(layer.weight_ih, threads)};
  PlanRequest request{kLanes, threads, 0, false, false, false};
  for (;;) {
    const Plan plan = choose_plan(layer, request);
    Workspace workspace;
    const double exposure = Forward(layer, plan, results, workspace).run(norms);
    if (exposure <= plan.exposure_limit) return {plan, exposure};
    request.exposure = 1.5 * exposure;  // Later frames may be somewhat larger still.
  }
}

}  // namespace fcl::FCL_TARGET
