// Feature maps in the kernels' own layout, and copies between them and the caller's arrays.
#pragma once

#include "conv/gemm.h"
#include "runtime/workspace.h"
#include "simd/parallel.h"

namespace fcl::FCL_TARGET::conv {

// The caller's (samples, channels, pixels), from some sample on.
template <class T>
View<T, 3> from_sample(View<T, 3> array, Index sample) {
  if (array.data) array.data += sample * array.stride[0];
  array.size[0] -= sample;
  return array;
}

// One of several equal parts of its channels.
template <class T>
View<T, 3> part_of(View<T, 3> array, Index part, Index parts) {
  array.size[1] /= parts;
  if (array.data) array.data += part * array.size[1] * array.stride[1];
  return array;
}

// How channels and pixels fall into vectors. A *block* is a vector's worth of channels and a
// *position* one pixel, or, with pixels in the lanes, one channel and a vector's worth of pixels.
inline Index count_blocks(const Layout& layout, Index channels) {
  return layout.pixels_in_lanes ? channels : ceil_div(channels, kLanes);
}
inline Index count_positions(const Layout& layout, Index pixels) {
  return layout.pixels_in_lanes ? ceil_div(layout.slot_samples * pixels, kLanes) : pixels;
}

// Vectors as (slots, blocks, parts, positions). Lanes with no channel or pixel hold zero.
class Maps {
 public:
  Maps(Workspace& workspace, const Layout& layout, Index slots, Index channels, Index pixels,
       Index parts = 1);

  const Layout layout;
  const Index channels, pixels, parts;
  const Index blocks, positions;
  const Index stride;  // Between rows. Row `block * parts + part` holds all of its positions.

  Index rows() const { return blocks * parts; }
  float* at(Index slot, Index row, Index position = 0) const {
    return data_ + (slot * rows() + row) * stride + position * kLanes;
  }

  // `array` starts at the slot's first sample. Absent, it reads as zeros and is not written.
  void read(Index slot, Range positions, const View<const float, 3>& array, Index part = 0) const;
  void write(Index slot, Range positions, const View<float, 3>& array, Index part = 0) const;
  void write_zeros(Range positions, const View<float, 3>& array) const;

  void clear(Index slot, Range positions) const;
  void copy(Index slot, Range positions, const Maps& source) const;
  void add(Index slot, Range positions, const Maps& source) const;

  // The L2 norm of each pixel's channels, which the accuracy guard reads. It is zero only if they
  // all are, and NaN only if one is. Only the blocked layout has norms.
  void measure(Index slot, Range positions) const;
  const float* norms(Index slot) const { return norms_ + slot * positions; }

 private:
  float* data_;
  float* norms_;
};

// Calls body(slot, positions, share) on stretches that cover some slots of such maps. Each of the
// `count_shares` shares is the same stretches in the same order, whichever thread runs it.
constexpr Index count_shares(Index threads) { return threads == 1 ? 1 : 4 * threads; }

template <class Body>
void for_each_stretch(const Maps& maps, Index slots, Index threads, const Body& body) {
  // At least a cache line of each of the caller's channels, and at most a page. With many channels
  // it is less, so that a stretch stays in L2 for the several passes that the body makes over it.
  const Index least = maps.layout.pixels_in_lanes ? 16 / kLanes : 16;
  const Index most = maps.rows() * kLanes > 64 ? 512 : 1024;
  const Index length = min(round_up(ceil_div(slots * maps.positions, threads), least), most);
  const Index per_slot = ceil_div(maps.positions, length), stretches = slots * per_slot;
  const Index shares = min(stretches, count_shares(threads));
  parallel_for(shares, threads, [&](Index share, Index) {
    const Range own = nth_part({0, stretches}, share, shares);
    for (Index stretch = own.begin; stretch < own.end; ++stretch) {
      const Index first = stretch % per_slot * length;
      body(stretch / per_slot, Range{first, min(first + length, maps.positions)}, share);
    }
  });
}

// One vector for each row of such maps, which is the same at every position: a bias.
class ChannelValues {
 public:
  // Part p is `channels` values of the array from first_index[p] on. An absent array is zeros.
  ChannelValues(Workspace& workspace, const Layout& layout, const View<const float, 1>& array,
                Index channels, Index parts, const Index* first_index);

  const float* at(Index row) const { return data_ + row * kLanes; }

 private:
  float* data_;
};

// Sums over all the positions of each row: the gradient of a bias. Each share has its own.
class ChannelSums {
 public:
  ChannelSums(Workspace& workspace, const Layout& layout, Index shares, Index channels,
              Index parts);

  FCL_INLINE void add(Index share, Index row, Floats values) const {
    double* const totals = data_ + (share * rows_ + row) * kLanes;
    for (int lane = 0; lane < kLanes; ++lane) totals[lane] += values[lane];
  }

  // The inverse of ChannelValues' reading.
  void write(const View<float, 1>& array, const Index* first_index) const;

 private:
  const Layout layout_;
  const Index shares_, channels_, parts_, rows_;
  double* const data_;
};

}  // namespace fcl::FCL_TARGET::conv
