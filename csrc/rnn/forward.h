// The forward pass: at each step, convolve the frame and update the state from the gates' sums.
#pragma once

#include "rnn/gates.h"
#include "rnn/input_ahead.h"
#include "rnn/records.h"

namespace fcl::FCL_TARGET {

class Forward {
 public:
  // With `ahead`, `layer` is the recurrent part alone.
  Forward(const Layer& layer, const Schedule& schedule, InputAhead* ahead, ExposureMeter& meter,
          const Results& results, Workspace& workspace)
      : layer_(layer),
        schedule_(schedule),
        ahead_(ahead),
        meter_(meter),
        results_(results),
        engine_(layer, schedule.steps, workspace),
        convolution_(engine_, workspace),
        planes_(engine_.hidden_planes),
        is_convolved_(ahead || layer.convolved_input.data),
        convolved_(workspace, is_convolved_ ? schedule.span * layer.batch : 0, kGates * planes_,
                   layer.pixels),
        hidden_(workspace, 2 * layer.batch, planes_, layer.pixels),
        cell_(workspace, layer.batch, planes_, layer.pixels),
        current_(allocate<Index>(workspace, layer.batch)) {}

  // Stops, and returns false, once the exposure passes the schedule's limit.
  bool run() {
    for (Index sample = 0; sample < layer_.batch; ++sample) current_[sample] = 2 * sample;
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      hidden_.read(current_[sample], pixels, frame_of(layer_.h_0, sample));
      cell_.read(sample, pixels, frame_of(layer_.c_0, sample));
      read_frame(step_at(layer_, 0), sample, pixels);
    });
    for (Index turn = 0; turn < layer_.steps; ++turn) {
      const bool begins_span = ahead_ && turn % schedule_.span == 0;
      if (begins_span) ahead_->read(turn, meter_);
      if (meter_.exposure() > schedule_.exposure_limit) return false;
      if (begins_span) ahead_->convolve(convolved_);
      take_step(turn);
      engine_.for_each_stretch([&](Index sample, Range pixels) {
        write_output(step_at(layer_, turn), sample, pixels);
        if (turn + 1 < layer_.steps) return read_frame(step_at(layer_, turn + 1), sample, pixels);
        hidden_.write(current_[sample], pixels, frame_of(results_.h_n, sample));
        cell_.write(sample, pixels, frame_of(results_.c_n, sample));
      });
    }
    return true;
  }

 private:
  void take_step(Index turn) {
    const Index step = step_at(layer_, turn);
    const auto hidden_of = [&](Index sample) { return hidden_.at(current_[sample], 0); };
    engine_.begin_step(step);
    convolution_.run(
        turn == 0 && !layer_.h_0.data, hidden_of, [&](const GateSums& sums, Index plane) {
          with_gates(layer_.gates, layer_.peephole.data != nullptr,
                     [&](const auto& gates) { update_state(gates, sums, turn, plane); });
        });
    for (Index sample = 0; sample < layer_.batch; ++sample) {
      current_[sample] ^= has_frame(layer_, step, sample);
    }
  }

  void read_frame(Index step, Index sample, Range pixels) const {
    if (!has_frame(layer_, step, sample)) return;
    meter_.watch_hidden(hidden_, current_[sample], pixels);
    if (layer_.input.data) {
      convolution_.input.read(sample, pixels, frame_of(layer_.input, step, sample));
      meter_.watch_input(convolution_.input, sample, pixels);
    }
    for (int gate = 0; layer_.convolved_input.data && gate < kGates; ++gate) {
      const auto frame = frame_of(layer_.convolved_input, step, sample);
      convolved_.read(sample, pixels, frame.part(layer_.gates.position[gate], kGates),
                      gate * planes_);
    }
  }

  void write_output(Index step, Index sample, Range pixels) const {
    if (!results_.output.data) return;
    const auto frame = frame_of(results_.output, step, sample);
    if (!has_frame(layer_, step, sample)) return clear_frame(frame, pixels);
    hidden_.write(current_[sample], pixels, frame);
  }

  template <class SomeGates>
  void update_state(const SomeGates gates, const GateSums& gate_sums, Index turn,
                    Index plane) const {
    Floats bias[kGates] = {};
    for (int gate = 0; layer_.bias.data && gate < kGates; ++gate) {
      const Index channel = layer_.gates.position[gate] * layer_.hidden_channels + plane * kLanes;
      bias[gate] = load_lanes(layer_.bias.data + channel * layer_.bias.stride[0],
                              layer_.hidden_channels - plane * kLanes, layer_.bias.stride[0]);
    }
    const Index step = step_at(layer_, turn), gate_stride = planes_ * cell_.stride();
    const Index first_convolved = turn % schedule_.span * layer_.batch;
    gate_sums.for_each_tile([&](const Tile& tile, const auto& for_each_pixel) FCL_LAMBDA {
      const Index sample = engine_.sample_of(tile);
      float* const cells = cell_.at(sample, plane);
      float* const hiddens = hidden_.at(current_[sample] ^ 1, plane);
      const Records<float> saved(layer_, results_.saved, step, sample, plane);
      const float* const convolved =
          is_convolved_ ? convolved_.at(first_convolved + sample, plane) : nullptr;
      for_each_pixel([&](Index pixel, const float* sums) FCL_LAMBDA {
        prefetch<Cache::kL1>(address_of(cells, (pixel + kPixelsAhead) * kLanes));
        prefetch<Cache::kL1>(address_of(hiddens, (pixel + kPixelsAhead) * kLanes));
        if (saved.exist()) saved.fetch<Cache::kL2>(pixel + kPixelsAhead);
        Floats values[kGates], peepholes[kPeepholes] = {};
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          values[gate] = load(sums + gate * kLanes) + bias[gate];
          if (!convolved) return;
          const float* const own = convolved + gate * gate_stride + pixel * kLanes;
          prefetch<Cache::kL2>(
              address_of(own, ahead_ ? convolved_.sample_stride() : kPixelsAhead * kLanes));
          values[gate] += load(own);
        });
        if (gates.has_peepholes()) engine_.load_peepholes(plane, pixel, peepholes);
        Floats cell = load(cells + pixel * kLanes);
        gates.update_cell(values, cell, peepholes);
        store(cells + pixel * kLanes, cell);
        store(hiddens + pixel * kLanes, values[kOutputGate]);
        if (saved.exist()) saved.write(pixel, values, cell);
      });
      // In a loop of its own, the cell's activation does not wait for the gates' long latencies.
      engine_.tiling.for_each_output(tile, [&](Index, Index pixel) FCL_LAMBDA {
        float* hidden = hiddens + pixel * kLanes;
        store(hidden, gates.hidden(load(hidden), load(cells + pixel * kLanes)));
      });
    });
  }

  const Layer& layer_;
  const Schedule& schedule_;
  InputAhead* const ahead_;
  ExposureMeter& meter_;
  const Results& results_;
  Engine engine_;
  Convolution convolution_;
  const Index planes_;
  const bool is_convolved_;
  const Planes convolved_;  // For each turn of a span, and each sample.
  const Planes hidden_;     // Two for each sample, since tiles read their neighbours' old state.
  const Planes cell_;
  Index* const current_;  // For each sample, which entry of hidden_ is up to date.
};

inline bool run_schedule(const Layer& layer, const Schedule& schedule, ExposureMeter& meter,
                         const Results& results) {
  Workspace workspace;
  if (schedule.span == 1) return Forward(layer, schedule, nullptr, meter, results, workspace).run();
  InputAhead ahead(layer, schedule, workspace);
  return Forward(recurrent_part(layer), schedule, &ahead, meter, results, workspace).run();
}

}  // namespace fcl::FCL_TARGET
