// The forward pass with pixels in lanes: for each block, the direct product and then the gates.
#pragma once

#include "rnn/gates.h"
#include "rnn/gemm.h"
#include "rnn/narrow/columns.h"
#include "rnn/passes.h"

namespace fcl::FCL_TARGET::narrow {

class Forward {
 public:
  Forward(const Layer& layer, const Results& results, Index threads, Workspace& workspace)
      : layer_(layer),
        results_(results),
        threads_(threads),
        channels_(layer.hidden_channels),
        weight_stride_(spread((channels_ + layer.in_channels) * layer.taps)),
        weights_(allocate<float>(workspace, kGates * channels_ * weight_stride_)),
        sums_(allocate<float>(workspace, threads * kGates * channels_ * kBlockFloats)),
        columns_(layer, 1, threads, workspace),
        hidden_{allocate_maps(workspace, layer, channels_),
                allocate_maps(workspace, layer, channels_)},
        cell_(allocate_maps(workspace, layer, channels_)) {
    for_each_weight(layer, layer.weight_hh, layer.weight_ih,
                    [&](Index gate, Index channel, Index tap, float weight) {
                      weights_[gate * weight_stride_ + channel * layer.taps + tap] = weight;
                    });
  }

  void run() const {
    for (Index turn = 0; turn < layer_.steps; ++turn) {
      parallel(4 * threads_, threads_, [&](Index part, Index worker) {
        for_each_block(layer_, part, 4 * threads_,
                       [&](const Block& block) { take_step(turn, block, worker); });
      });
    }
  }

 private:
  template <class T>
  struct State {
    Frame<T> hidden, cell;
  };

  State<float> state_after(Index turn, Index sample) const {
    const bool is_last = turn + 1 == layer_.steps;
    return {frame_of(is_last ? results_.h_n : hidden_[turn % 2], sample),
            frame_of(is_last ? results_.c_n : cell_, sample)};
  }
  State<const float> state_before(Index turn, Index sample) const {
    if (turn == 0) return {frame_of(layer_.h_0, sample), frame_of(layer_.c_0, sample)};
    const auto [hidden, cell] = state_after(turn - 1, sample);
    return {hidden.read_only(), cell.read_only()};
  }

  void take_step(Index turn, const Block& block, Index worker) const {
    const Index step = step_at(layer_, turn);
    const auto old = state_before(turn, block.sample);
    const auto next = state_after(turn, block.sample);
    if (!has_frame(layer_, step, block.sample)) {
      block.of(next.hidden).assign(block.of(old.hidden));
      block.of(next.cell).assign(block.of(old.cell));
      block.of(results_.output, step).clear();
      return;
    }
    float* const sums = sums_ + worker * kGates * channels_ * kBlockFloats;
    convolve(step, block, old.hidden, sums, worker);
    with_gates(layer_.gates, layer_.peephole.data != nullptr, [&](const auto& gates) {
      update_state(gates, step, block, sums, block.of(old.cell), next);
    });
  }

  void convolve(Index step, const Block& block, const Frame<const float>& hidden, float* sums,
                Index worker) const {
    const auto convolved = block.of(layer_.convolved_input, step);
    for (Index row = 0; row < kGates * channels_; ++row) {
      const float bias = layer_.bias.data ? layer_.bias.data[row * layer_.bias.stride[0]] : 0;
      for (Index vector = 0; vector < block.vectors(); ++vector) {
        store(sums + row * kBlockFloats + vector * kLanes, bias + convolved.read(row, vector));
      }
    }
    const auto add = [&](const Frame<const float>& frame, const float* weights) {
      for_each_piece(frame.data ? frame.channels * layer_.taps : 0, [&](Range rows) {
        multiply({weights + rows.begin, weight_stride_, columns_.fill(frame, block, rows, worker),
                  kBlockFloats, sums, kGates * channels_, rows.size(), block.vectors(), true});
      });
    };
    columns_.begin(block, worker);
    add(hidden, weights_);
    add(frame_of(layer_.input, step, block.sample), weights_ + channels_ * layer_.taps);
  }

  template <class SomeGates>
  void update_state(const SomeGates gates, Index step, const Block block, const float* sums,
                    const Rows<const float> old_cell, const State<float>& next) const {
    const auto hidden = block.of(next.hidden), new_cell = block.of(next.cell),
               output = block.of(results_.output, step);
    const auto saved = block.saved(layer_, results_.saved, step);
    const auto peephole = block.of(frame_of(layer_.peephole));
    for (Index channel = 0; channel < channels_; ++channel) {
      hidden.fetch_later(channel);
      new_cell.fetch_later(channel);
      output.fetch_later(channel);
      Floats output_gates[kBlockVectors], cells[kBlockVectors];
      for (Index vector = 0; vector < block.vectors(); ++vector) {
        Floats values[kGates], peepholes[kPeepholes] = {};
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          const Index row = layer_.gates.position[gate] * channels_ + channel;
          values[gate] = load(sums + row * kBlockFloats + vector * kLanes);
        });
        for (int gate = 0; gates.has_peepholes() && gate < kPeepholes; ++gate) {
          peepholes[gate] = peephole.read(gate * channels_ + channel, vector);
        }
        Floats cell = old_cell.read(channel, vector);
        gates.update_cell(values, cell, peepholes);
        new_cell.write(channel, vector, cell);
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          saved.write(gate * channels_ + channel, vector, values[gate]);
        });
        saved.write(kSavedCell * channels_ + channel, vector, cell);
        output_gates[vector] = values[kOutputGate];
        cells[vector] = cell;
      }
      for (Index vector = 0; vector < block.vectors(); ++vector) {
        const Floats values = gates.hidden(output_gates[vector], cells[vector]);
        hidden.write(channel, vector, values);
        output.write(channel, vector, values);
      }
    }
  }

  const Layer& layer_;
  const Results& results_;
  const Index threads_, channels_, weight_stride_;
  float* const weights_;  // (4C, channels of the frame, taps)
  float* const sums_;     // (workers, 4C, one block)
  const Columns columns_;
  const View<float, 3> hidden_[2];  // Two, since blocks read their neighbours' old state.
  const View<float, 3> cell_;
};

}  // namespace fcl::FCL_TARGET::narrow
