// What both time loops share: the order of the steps, and the caller's arrays for one group of
// slots.
#pragma once

#include "conv/shards.h"
#include "rnn/kernels.h"

namespace fcl::FCL_TARGET::rnn {

using namespace fcl::rnn;
using conv::Maps;

// The time loops themselves.
Outcome forward(const Layer& layer, const Results& results, const conv::Resources& resources);
Outcome backward(const Layer& layer, const ResultGradients& incoming, const Gradients& gradients,
                 const conv::Resources& resources);

// A *turn* counts the steps in the order in which they run. Slots count from the group's first.
class Group {
 public:
  static constexpr Index kNoTurn = -1;

  Group(const Layer& layer, const conv::Layout& layout, Range slots)
      : layer(layer), layout(layout), size(slots.size()), first_slot_(slots.begin) {}

  const Layer& layer;
  const conv::Layout layout;
  const Index size;

  Index step_at(Index turn) const { return layer.reverse ? layer.sizes.steps - 1 - turn : turn; }
  Index first_sample(Index slot) const { return (first_slot_ + slot) * layout.slot_samples; }

  // With a mask, a slot is one sample.
  bool has_frame(Index turn, Index slot) const {
    const auto& mask = layer.mask;
    return !mask.data ||
           mask.data[step_at(turn) * mask.stride[0] + first_sample(slot) * mask.stride[1]];
  }

  // The turn that made the state which this one reads.
  Index previous_turn(Index turn, Index slot) const {
    while (--turn != kNoTurn && !has_frame(turn, slot)) {
    }
    return turn;
  }

  // Lists the slots with a frame at some turns. Those of each later turn come `stride` higher.
  conv::Slots list_slots(Range turns, Index stride, Index* list) const {
    Index count = 0;
    for (Index turn = turns.begin; turn < turns.end; ++turn) {
      for (Index slot = 0; slot < size; ++slot) {
        if (has_frame(turn, slot)) list[count++] = (turn - turns.begin) * stride + slot;
      }
    }
    return {list, count};
  }

  template <class T>
  View<T, 3> state(const View<T, 3>& array, Index slot) const {
    return conv::from_sample(array, first_sample(slot));
  }

  template <class T>
  View<T, 3> frame(const View<T, 4>& array, Index turn, Index slot) const {
    T* const data = array.data ? array.data + step_at(turn) * array.stride[0] : nullptr;
    return state(View<T, 3>{data,
                            {array.size[1], array.size[2], array.size[3]},
                            {array.stride[1], array.stride[2], array.stride[3]}},
                 slot);
  }

 private:
  const Index first_slot_;
};

// The first of each gate's values in the caller's bias, and of each of a parameter's.
struct FirstChannels {
  explicit FirstChannels(const Layer& layer) {
    const Index channels = layer.sizes.hidden_channels;
    for (int gate = 0; gate < kMaxGates; ++gate)
      of_gate[gate] = layer.cell.position[gate] * channels;
    for (int index = 0; index < kMaxParameters; ++index) of_parameter[index] = index * channels;
  }

  Index of_gate[kMaxGates], of_parameter[kMaxParameters];
};

// Makes maps with the state's channels and pixels.
struct StateMaps {
  const Sizes& sizes;
  const conv::Batching& batching;
  Workspace& workspace;

  // For each slot of a group, `copies` times.
  Maps operator()(Index copies = 1, Index parts = 1) const {
    return {workspace,
            batching.layout,
            copies * batching.group,
            sizes.hidden_channels,
            sizes.geometry.output_pixels,
            parts};
  }
};

// The cell's own parameter, such as peepholes. It is zeros if absent.
class Parameter {
 public:
  Parameter(const Layer& layer, const conv::Layout& layout, Workspace& workspace)
      : is_present(layer.channel_parameter.data || layer.pixel_parameter.data),
        count_(kCells[layer.cell.cell].parameters),
        per_pixel_(layer.pixel_parameter.data),
        by_channel_(workspace, layout, layer.channel_parameter, layer.sizes.hidden_channels, count_,
                    FirstChannels(layer).of_parameter),
        by_pixel_(workspace, layout, per_pixel_, layer.sizes.hidden_channels,
                  layer.sizes.geometry.output_pixels, count_) {
    for (Index index = 0; per_pixel_ && index < count_; ++index) {
      by_pixel_.read(0, {0, by_pixel_.positions},
                     conv::part_of(layer.pixel_parameter, index, count_), index);
    }
  }

  const bool is_present;

  // Those of one block.
  struct Rows {
    const float* data;
    Index stride, position_stride;

    FCL_INLINE Floats at(int index, Index position) const {
      return load(data + index * stride + position * position_stride);
    }
  };
  Rows of_block(Index block) const {
    if (per_pixel_) return {by_pixel_.at(0, block * count_), by_pixel_.stride, kLanes};
    return {by_channel_.at(block * count_), kLanes, 0};
  }

 private:
  const Index count_;
  const bool per_pixel_;
  const conv::ChannelValues by_channel_;
  const Maps by_pixel_;
};

// Whether the code that is compiled for tanh and sigmoid, and no peepholes, can serve.
inline bool is_usual(const Layer& layer, const Parameter& parameter) {
  return layer.cell.activation == Activation::kTanh &&
         layer.cell.gate_activation == Activation::kSigmoid &&
         (!parameter.is_present || kCells[layer.cell.cell].keeps_input_apart);
}

}  // namespace fcl::FCL_TARGET::rnn
