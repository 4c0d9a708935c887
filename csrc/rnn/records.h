// What the tiled forward pass saves for the backward pass: the gates and c, as (T, B, planes,
// pixels, kSavedValues, channels of the plane).
#pragma once

#include "rnn/problem.h"
#include "simd/prefetch.h"

namespace fcl::FCL_TARGET {

// Those of one plane of one sample at one step.
template <class T>
class Records {
 public:
  Records(const Layer& layer, T* saved, Index step, Index sample, Index plane)
      : lanes_(min<Index>(layer.hidden_channels - plane * kLanes, kLanes)), data_(saved) {
    const Index channel = (step * layer.batch + sample) * layer.hidden_channels + plane * kLanes;
    if (saved) data_ += channel * layer.pixels * kSavedValues;
    MaskOf<Floats> lane_numbers;
    unroll<kLanes>([&](auto lane) FCL_LAMBDA { lane_numbers[int(lane)] = lane; });
    used_ = lane_numbers < static_cast<int>(lanes_);
  }

  bool exist() const { return data_ != nullptr; }

  // May load past the last record, where kSavedNotes leaves room.
  FCL_INLINE Floats read(Index pixel, int value) const {
    return Floats(MaskOf<Floats>(load(data_ + (pixel * kSavedValues + value) * lanes_)) & used_);
  }

  FCL_INLINE void write(Index pixel, const Floats (&gates)[kGates], Floats cell) const {
    float* const record = data_ + pixel * kSavedValues * lanes_;
    float staged[kSavedValues * kLanes];  // Whole vectors would reach into the next record.
    float* const to = lanes_ == kLanes ? record : staged;
    unroll<kGates>([&](auto gate) FCL_LAMBDA { store(to + gate * lanes_, gates[gate]); });
    store(to + kSavedCell * lanes_, cell);
    if (lanes_ == kLanes) return;
    for (Index lane = 0; lane < lanes_; ++lane) {
      __builtin_memcpy(record + lane * kSavedValues, staged + lane * kSavedValues,
                       kSavedValues * sizeof(float));
    }
  }

  template <Cache Level>
  FCL_INLINE void fetch(Index pixel) const {
    constexpr int lines = ceil_div(kSavedValues * sizeof(Floats), 64);
    prefetch<Level, lines>(address_of(data_, pixel * kSavedValues * lanes_));
  }

  template <Cache Level>
  FCL_INLINE void fetch(Index pixel, int value) const {
    prefetch<Level>(address_of(data_, (pixel * kSavedValues + value) * lanes_));
  }

 private:
  Index lanes_;
  T* data_;
  MaskOf<Floats> used_;
};

}  // namespace fcl::FCL_TARGET
