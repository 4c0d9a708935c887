// What the forward pass saves for the backward pass, as (slots, turns, blocks, positions, the
// cell's saved values, lanes). Empty lanes take no room, so the size is the same on every machine.
#pragma once

#include "rnn/steps.h"

namespace fcl::FCL_TARGET::rnn {

// Those of one block of one slot at one turn. It also knows which lanes are in use.
template <class T, int Values>
class Records {
 public:
  FCL_INLINE Records(const Group& group, T* saved, Index turn, Index slot, Index block) {
    const Sizes& sizes = group.layer.sizes;
    const bool has_pixels = group.layout.pixels_in_lanes;
    const Index first_sample = group.first_sample(slot),
                channel = has_pixels ? block : block * kLanes;
    const Index samples = min(group.layout.slot_samples, sizes.batch - first_sample);
    const Index pixels = samples * sizes.geometry.output_pixels;
    lanes_ = has_pixels ? kLanes : min<Index>(sizes.hidden_channels - channel, kLanes);
    end_ = has_pixels ? pixels : (pixels + 1) * kLanes;
    const Index frames = first_sample * sizes.steps + turn * samples;
    data_ = saved ? saved + (frames * sizes.hidden_channels * sizes.geometry.output_pixels +
                             channel * pixels) *
                                Values
                  : nullptr;
  }

  bool exist() const { return data_ != nullptr; }

  // Those of one position.
  struct Record {
    T* data;
    Index lanes;  // May be negative past the last pixel.

    FCL_INLINE Floats only_used(Floats values) const {
      if (lanes == kLanes) return values;
      MaskOf<Floats> numbers;
      unroll<kLanes>([&](auto lane) FCL_LAMBDA { numbers[int(lane)] = lane; });
      return numbers < static_cast<int>(lanes) ? values : Floats{};
    }
    // May load past the last record, where the notes leave room.
    FCL_INLINE Floats read(int value) const {
      return lanes > 0 ? only_used(load(data + value * lanes)) : Floats{};
    }
    FCL_INLINE void write(int value, Floats values) const {
      if (lanes == kLanes) return store(data + value * kLanes, values);
      if (lanes > 0) write_some(data + value * lanes, values, lanes);
    }
  };

  FCL_INLINE Record at(Index position) const {
    const Index lanes = min(lanes_, end_ - position * kLanes);
    return {data_ ? data_ + position * Values * lanes_ : nullptr, lanes};
  }

  template <Cache Level>
  FCL_INLINE void fetch(Index position) const {
    prefetch<Level, ceil_div(Values * sizeof(Floats), 64)>(
        address_of(data_, position * Values * lanes_));
  }

 private:
  // In pieces of halving size. A whole vector would reach into a record that another thread writes.
  static FCL_INLINE void write_some(float* to, Floats values, Index lanes) {
    float from[kLanes];
    store(from, values);
    unroll<__builtin_ctz(kLanes)>([&](auto power) FCL_LAMBDA {
      constexpr int count = 1 << decltype(power){};
      const Index first = lanes & -2 * count;
      if (lanes & count) __builtin_memcpy(to + first, from + first, count * sizeof(float));
    });
  }

  T* data_;
  Index lanes_, end_;
};

}  // namespace fcl::FCL_TARGET::rnn
