// The backward pass, the forward pass transposed. For each step and each wave of tiles:
// differentiate the gates and transform their gradients; multiply by the weights and transform back
// to patches; add the overlapping patches to the frame's gradient. The transformed gradients and
// frames stay in a history until there are enough for the weight gradient.
#pragma once

#include "rnn/frame_gradient.h"
#include "rnn/gates.h"
#include "rnn/records.h"

namespace fcl::FCL_TARGET {

class Backward {
 public:
  Backward(const Layer& layer, const Plan& plan, const ResultGradients& incoming,
           const Gradients& gradients, Workspace& workspace)
      : layer_(layer),
        plan_(plan),
        incoming_(incoming),
        gradients_(gradients),
        engine_(layer, plan, workspace),
        waves_(engine_),
        planes_(engine_.hidden_planes),
        weight_gradient_(engine_, gradients, workspace),
        frame_gradient_(engine_, weight_gradient_, gradients.input.data != nullptr, workspace),
        grad_frame_(frame_gradient_.planes),
        input_(workspace, gradients.weight_ih.data ? layer.batch : 0, engine_.input_planes,
               layer.pixels),
        old_hidden_(workspace, gradients.weight_hh.data ? layer.batch : 0, planes_, layer.pixels),
        first_cell_(workspace, layer.c_0.data ? layer.batch : 0, planes_, layer.pixels),
        grad_hidden_(workspace, layer.batch, planes_, layer.pixels),
        grad_cell_(workspace, layer.batch, planes_, layer.pixels),
        grad_convolved_(workspace, gradients.convolved_input.data ? layer.batch : 0,
                        kGates * planes_, layer.pixels),
        grad_peepholes_(workspace, gradients.peephole.data ? layer.batch : 0, kPeepholes * planes_,
                        layer.pixels),
        bias_sums_(allocate<double>(workspace, waves_.max_shares() * planes_ * kBlockFloats)),
        previous_step_(allocate<Index>(workspace, layer.batch)),
        from_outputs_(Transform::of<&Winograd::output, Direction::kToPoints>(layer, plan)) {}

  void run() {
    read_final_gradients();
    for (Index turn = layer_.steps - 1; turn >= 0; --turn) {
      const Index step = step_at(layer_, turn);
      engine_.begin_step(step);
      read_step(turn);
      for (Index wave = 0; wave < waves_.count(); ++wave) {
        weight_gradient_.make_room(wave);
        transform_wave(step, wave);
        frame_gradient_.add_wave(wave, turn == 0 && !gradients_.h_0.data);
        weight_gradient_.record(wave);
      }
      write_input_gradient(step);
    }
    weight_gradient_.finish();
    write_initial_gradients();
    write_bias_gradient();
  }

 private:
  void read_final_gradients() {
    __builtin_memset(bias_sums_, 0, waves_.max_shares() * planes_ * kBlockFloats * sizeof(double));
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      if (layer_.c_0.data) first_cell_.read(sample, pixels, frame_of(layer_.c_0, sample));
      grad_frame_.read(sample, pixels, frame_of(incoming_.h_n, sample));
      grad_cell_.read(sample, pixels, frame_of(incoming_.c_n, sample));
      if (gradients_.peephole.data) grad_peepholes_.clear(sample, pixels);
    });
  }

  // Gathers the gradient of this step's h, and rebuilds the frame that the step read.
  void read_step(Index turn) {
    const Index step = step_at(layer_, turn);
    find_previous_steps(layer_, turn, previous_step_);
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      if (!has_frame(layer_, step, sample)) return;
      grad_hidden_.read(sample, pixels, frame_of(incoming_.output, step, sample));
      for (Index plane = 0; plane < planes_; ++plane) {
        float* total = grad_hidden_.at(sample, plane);
        const float* carried = grad_frame_.at(sample, plane);
        for (Index offset = pixels.begin * kLanes; offset < pixels.end * kLanes; offset += kLanes) {
          store(total + offset, load(total + offset) + load(carried + offset));
        }
      }
      grad_frame_.clear(sample, pixels);
      if (gradients_.weight_ih.data)
        input_.read(sample, pixels, frame_of(layer_.input, step, sample));
      if (gradients_.weight_hh.data) rebuild_old_hidden(sample, pixels);
    });
  }

  // From the saved gates, not from the output, which the caller may have changed or never kept.
  void rebuild_old_hidden(Index sample, Range pixels) const {
    const Index step = previous_step_[sample];
    if (step == kNoStep) return old_hidden_.read(sample, pixels, frame_of(layer_.h_0, sample));
    with_gates(layer_.gates, false, [&](const auto gates) {
      for (Index plane = 0; plane < planes_; ++plane) {
        const Records<const float> saved(layer_, incoming_.saved, step, sample, plane);
        float* hiddens = old_hidden_.at(sample, plane);
        for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel) {
          store(hiddens + pixel * kLanes,
                gates.hidden(saved.read(pixel, kOutputGate), saved.read(pixel, kSavedCell)));
        }
      }
    });
  }

  void transform_wave(Index step, Index wave) {
    const auto hidden_of = [&](Index sample) { return old_hidden_.at(sample, 0); };
    waves_.for_each_share(
        wave, [&](Index share, const Run& run, Index part, Index parts, Index worker) {
          const Row first_row = weight_gradient_.row_of(run);
          const Range planes = nth_part({0, planes_}, part, parts);
          with_gates(layer_.gates, layer_.peephole.data != nullptr, [&](const auto& gates) {
            for (Index plane = planes.begin; plane < planes.end; ++plane) {
              differentiate_gates(gates, step, run.tiles, plane, first_row,
                                  bias_sums_ + (share * planes_ + plane) * kBlockFloats,
                                  engine_.scratch(worker));
            }
          });
          engine_.transform_frame(run.tiles, nth_part(weight_gradient_.planes(), part, parts),
                                  hidden_of, input_, weight_gradient_.frames(), first_row, worker);
        });
  }

  template <class SomeGates>
  void differentiate_gates(const SomeGates gates, Index step, Range tiles, Index plane,
                           Row first_row, double* bias_sums, const Scratch& scratch) const {
    const Index gate_stride = planes_ * grad_cell_.stride();
    const PointMatrices& grad_gates = weight_gradient_.grad_gates();
    float* row = grad_gates.at(first_row, plane * kBlockFloats);
    Floats sums[kGates] = {};
    const Index output_stride =
        from_outputs_.is_identity() ? grad_gates.row_stride() : kBlockFloats;
    engine_.tiling.for_each_tile(tiles, [&](Index, const Tile& tile) FCL_LAMBDA {
      const Index sample = engine_.sample_of(tile);
      const Index previous_step = previous_step_[sample];
      const Records<const float> saved(layer_, incoming_.saved, step, sample, plane);
      const Records<const float> previous(layer_,
                                          previous_step == kNoStep ? nullptr : incoming_.saved,
                                          previous_step, sample, plane);
      const float* const first_cells = layer_.c_0.data ? first_cell_.at(sample, plane) : nullptr;
      const float* const grad_hiddens = grad_hidden_.at(sample, plane);
      float* const grad_cells = grad_cell_.at(sample, plane);
      float* const grad_convolved =
          gradients_.convolved_input.data ? grad_convolved_.at(sample, plane) : nullptr;
      float* const outputs = from_outputs_.is_identity() ? row : scratch.elements;
      PointsAhead next_row(address_of(row, grad_gates.row_stride()), grad_gates.point_stride(),
                           plan_.points);
      if (engine_.tiling.overhangs(tile))
        __builtin_memset(outputs, 0, engine_.tiling.outputs() * kBlockFloats * sizeof(float));
      engine_.tiling.for_each_output(tile, [&](Index output, Index pixel) FCL_LAMBDA {
        unroll<2>([&](auto) FCL_LAMBDA { next_row.fetch<kBlockLines>(); });
        const Index later = pixel + kPixelsAhead;
        saved.fetch<Cache::kL1>(later);
        if (previous.exist()) previous.fetch<Cache::kL1>(later, kSavedCell);
        prefetch<Cache::kL1>(address_of(grad_hiddens, later * kLanes));
        prefetch<Cache::kL1>(address_of(grad_cells, later * kLanes));
        Floats values[kGates], peepholes[kPeepholes] = {};
        unroll<kGates>([&](auto gate) FCL_LAMBDA { values[gate] = saved.read(pixel, gate); });
        if (gates.has_peepholes()) engine_.load_peepholes(plane, pixel, peepholes);
        Floats grad_cell = load(grad_cells + pixel * kLanes);
        const Floats old_cell = previous.exist() ? previous.read(pixel, kSavedCell)
                                : first_cells    ? load(first_cells + pixel * kLanes)
                                                 : Floats{};
        gates.differentiate(values, old_cell, saved.read(pixel, kSavedCell),
                            load(grad_hiddens + pixel * kLanes), grad_cell, peepholes);
        store(grad_cells + pixel * kLanes, grad_cell);
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          store(outputs + output * output_stride + gate * kLanes, values[gate]);
          sums[gate] += values[gate];
          if (grad_convolved)
            store(grad_convolved + gate * gate_stride + pixel * kLanes, values[gate]);
        });
        if (gates.has_peepholes() && gradients_.peephole.data) {
          unroll<kPeepholes>([&](auto gate) FCL_LAMBDA {
            float* total = grad_peepholes_.at(sample, gate * planes_ + plane, pixel);
            store(total, load(total) + peepholes[gate]);
          });
        }
      });
      if (!from_outputs_.is_identity())
        from_outputs_({outputs, kBlockFloats}, {row, grad_gates.point_stride()}, kGates,
                      scratch.transform);
      row += tile.count * grad_gates.row_stride();
    });
    unroll<kGates>([&](auto gate)
                       FCL_LAMBDA { store(scratch.elements + gate * kLanes, sums[gate]); });
    for (Index column = 0; column < kBlockFloats; ++column)
      bias_sums[column] += scratch.elements[column];
  }

  void write_input_gradient(Index step) {
    const auto& gradient = gradients_.input.data ? gradients_.input : gradients_.convolved_input;
    if (!gradient.data) return;
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      const auto frame = frame_of(gradient, step, sample);
      if (!has_frame(layer_, step, sample)) return clear_frame(frame, pixels);
      if (gradients_.input.data) return grad_frame_.write(sample, pixels, frame, planes_);
      for (int gate = 0; gate < kGates; ++gate) {
        grad_convolved_.write(sample, pixels, frame.part(layer_.gates.position[gate], kGates),
                              gate * planes_);
      }
    });
  }

  void write_initial_gradients() {
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      grad_frame_.write(sample, pixels, frame_of(gradients_.h_0, sample));
      grad_cell_.write(sample, pixels, frame_of(gradients_.c_0, sample));
      for (int gate = 0; gradients_.peephole.data && gate < kPeepholes; ++gate) {
        grad_peepholes_.write(sample, pixels,
                              frame_of(gradients_.peephole, sample).part(gate, kPeepholes),
                              gate * planes_);
      }
    });
  }

  void write_bias_gradient() const {
    for (int gate = 0; gradients_.bias.data && gate < kGates; ++gate) {
      for (Index channel = 0; channel < layer_.hidden_channels; ++channel) {
        const Index column = channel / kLanes * kBlockFloats + gate * kLanes + channel % kLanes;
        double total = 0;
        for (Index share = 0; share < waves_.max_shares(); ++share) {
          total += bias_sums_[share * planes_ * kBlockFloats + column];
        }
        const Index index = layer_.gates.position[gate] * layer_.hidden_channels + channel;
        gradients_.bias.data[index * gradients_.bias.stride[0]] = static_cast<float>(total);
      }
    }
  }

  const Layer& layer_;
  const Plan& plan_;
  const ResultGradients& incoming_;
  const Gradients& gradients_;
  Engine engine_;
  const Waves waves_;
  const Index planes_;
  WeightGradient weight_gradient_;
  FrameGradient frame_gradient_;
  const Planes& grad_frame_;
  const Planes input_, old_hidden_, first_cell_;
  const Planes grad_hidden_, grad_cell_, grad_convolved_, grad_peepholes_;
  double* const bias_sums_;     // (shares, planes, gates, lanes)
  Index* const previous_step_;  // For each sample, the step that made the state this one read.
  const Transform from_outputs_;
};

}  // namespace fcl::FCL_TARGET
