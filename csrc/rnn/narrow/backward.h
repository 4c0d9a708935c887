// The backward pass with pixels in lanes. For each step: differentiate the gates; then, for each
// block, gather their gradients at every tap, which serves the frame's gradient and the weights'.
#pragma once

#include "rnn/gates.h"
#include "rnn/narrow/weight_gradient.h"
#include "rnn/passes.h"

namespace fcl::FCL_TARGET::narrow {

class Backward {
 public:
  Backward(const Layer& layer, const ResultGradients& incoming, const Gradients& gradients,
           Index threads, Workspace& workspace)
      : layer_(layer),
        incoming_(incoming),
        gradients_(gradients),
        threads_(threads),
        channels_(layer.hidden_channels),
        frame_channels_(channels_ + layer.in_channels),
        depth_(kGates * channels_ * layer.taps),
        weights_(allocate<float>(workspace, frame_channels_ * spread(depth_))),
        blocks_(allocate<float>(workspace, threads * 2 * frame_channels_ * kBlockFloats)),
        columns_(layer, -1, threads, workspace),
        weight_gradient_(layer, gradients, threads, workspace),
        grad_hidden_(allocate_maps(workspace, layer, channels_)),
        grad_cell_(allocate_maps(workspace, layer, channels_)),
        grad_gates_(allocate_maps(workspace, layer, kGates * channels_)),
        previous_step_(allocate<Index>(workspace, layer.batch)) {
    for_each_weight(
        layer, layer.weight_hh, layer.weight_ih,
        [&, stride = spread(depth_)](Index gate, Index channel, Index tap, float weight) {
          weights_[channel * stride + gate * layer.taps + tap] = weight;
        });
  }

  void run() {
    in_parts([&](const Block& block, Index) {
      block.of(grad_hidden_).assign(block.of(incoming_.h_n));
      block.of(grad_cell_).assign(block.of(incoming_.c_n));
      block.of(gradients_.peephole).clear();
    });
    for (Index turn = layer_.steps - 1; turn >= 0; --turn) {
      const Index step = step_at(layer_, turn);
      find_previous_steps(layer_, turn, previous_step_);
      in_parts([&](const Block& block, Index part) {
        if (!has_frame(layer_, step, block.sample)) return;
        with_gates(layer_.gates, layer_.peephole.data != nullptr,
                   [&](const auto& gates) { differentiate_gates(gates, step, block, part); });
      });
      in_parts([&](const Block& block, Index part) { convolve_back(step, block, part); });
    }
    in_parts([&](const Block& block, Index) {
      block.of(gradients_.h_0).assign(block.of(grad_hidden_));
      block.of(gradients_.c_0).assign(block.of(grad_cell_));
    });
    weight_gradient_.finish();
  }

 private:
  // Each part has its own sums and scratch memory, so results do not depend on who runs it.
  template <class Body>
  void in_parts(const Body& body) const {
    parallel(threads_, threads_, [&](Index part, Index) {
      for_each_block(layer_, part, threads_, [&](const Block& block) { body(block, part); });
    });
  }

  template <class SomeGates>
  void differentiate_gates(const SomeGates gates, Index step, const Block block, Index part) const {
    const Index previous_step = previous_step_[block.sample];
    const auto saved = block.saved(layer_, incoming_.saved, step);
    const auto old_cell =
        previous_step == kNoStep
            ? block.of(layer_.c_0)
            : block.saved(layer_, incoming_.saved, previous_step).part(kSavedCell, kSavedValues);
    const auto peephole = block.of(frame_of(layer_.peephole)),
               grad_output = block.of(incoming_.output, step);
    const auto grad_hidden = block.of(grad_hidden_), grad_cells = block.of(grad_cell_),
               grad_gates = block.of(grad_gates_), grad_peepholes = block.of(gradients_.peephole);
    for (Index channel = 0; channel < channels_; ++channel) {
      grad_hidden.fetch_later(channel);
      grad_cells.fetch_later(channel);
      for (int gate = 0; gate < kGates; ++gate) grad_gates.fetch_later(gate * channels_ + channel);
      grad_output.fetch_later(channel);
      Floats sums[kGates] = {};
      const auto row_of = [&](int gate) {
        return layer_.gates.position[gate] * channels_ + channel;
      };
      for (Index vector = 0; vector < block.vectors(); ++vector) {
        const auto read = [&](const auto& rows, Index position = 0) FCL_LAMBDA {
          return rows.read(position * channels_ + channel, vector);
        };
        Floats values[kGates], peepholes[kPeepholes] = {}, grad_cell = read(grad_cells);
        unroll<kGates>([&](auto gate) FCL_LAMBDA { values[gate] = read(saved, gate); });
        for (int gate = 0; gates.has_peepholes() && gate < kPeepholes; ++gate) {
          peepholes[gate] = read(peephole, gate);
        }
        gates.differentiate(values, read(old_cell), read(saved, kSavedCell),
                            read(grad_hidden) + read(grad_output), grad_cell, peepholes);
        grad_cells.write(channel, vector, grad_cell);
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          grad_gates.write(row_of(gate), vector, values[gate]);
          sums[gate] += values[gate];  // Lanes past the last pixel read zeros, and give zeros.
        });
        for (int gate = 0; gates.has_peepholes() && gate < kPeepholes; ++gate) {
          grad_peepholes.write(gate * channels_ + channel, vector,
                               read(grad_peepholes, gate) + peepholes[gate]);
        }
      }
      for (int gate = 0; gate < kGates; ++gate)
        weight_gradient_.add_to_bias(part, row_of(gate), sums[gate]);
    }
  }

  void convolve_back(Index step, const Block& block, Index part) const {
    const auto grad_input = block.of(gradients_.input, step),
               grad_convolved = block.of(gradients_.convolved_input, step);
    if (!has_frame(layer_, step, block.sample)) {
      grad_input.clear();
      grad_convolved.clear();
      return;
    }
    float* const frame = blocks_ + part * 2 * frame_channels_ * kBlockFloats;
    float* const grad_frame = frame + frame_channels_ * kBlockFloats;
    if (gradients_.weight_hh.data) rebuild_old_hidden(block, block.in_scratch(frame, channels_));
    if (gradients_.weight_ih.data) {
      block.in_scratch(frame + channels_ * kBlockFloats, layer_.in_channels)
          .assign(block.of(layer_.input, step));
    }
    columns_.begin(block, part);
    for_each_piece(depth_, [&](Range rows) {
      const float* columns = columns_.fill(frame_of(grad_gates_, block.sample), block, rows, part);
      multiply({weights_ + rows.begin, spread(depth_), columns, kBlockFloats, grad_frame,
                gradients_.input.data ? frame_channels_ : channels_, rows.size(), block.vectors(),
                rows.begin > 0});
      weight_gradient_.add(part, frame, columns, rows, block.pixels.size());
    });
    weight_gradient_.end_block(part);
    block.of(grad_hidden_).assign(block.in_scratch(grad_frame, channels_));
    grad_input.assign(block.in_scratch(grad_frame + channels_ * kBlockFloats, layer_.in_channels));
    grad_convolved.assign(block.of(grad_gates_));
  }

  // From the saved gates, not from the output, which the caller may have changed or never kept.
  void rebuild_old_hidden(const Block& block, const Rows<float> hidden) const {
    const Index step = previous_step_[block.sample];
    if (step == kNoStep) return hidden.assign(block.of(layer_.h_0));
    const auto saved = block.saved(layer_, incoming_.saved, step);
    with_gates(layer_.gates, false, [&](const auto gates) {
      for (Index channel = 0; channel < channels_; ++channel) {
        for (Index vector = 0; vector < block.vectors(); ++vector) {
          const Floats output_gate = saved.read(kOutputGate * channels_ + channel, vector);
          const Floats cell = saved.read(kSavedCell * channels_ + channel, vector);
          hidden.write(channel, vector, gates.hidden(output_gate, cell));
        }
      }
    });
  }

  const Layer& layer_;
  const ResultGradients& incoming_;
  const Gradients& gradients_;
  const Index threads_, channels_, frame_channels_, depth_;
  float* const weights_;  // (channels of the frame, 4C, taps)
  float* const blocks_;   // For each part, one block of the frame and one of its gradient.
  const Columns columns_;
  const WeightGradient weight_gradient_;
  const View<float, 3> grad_hidden_, grad_cell_, grad_gates_;
  Index* const previous_step_;
};

}  // namespace fcl::FCL_TARGET::narrow
