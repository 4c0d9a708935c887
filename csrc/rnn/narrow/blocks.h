// The kernels in this folder hold pixels in a vector's lanes, and work on the caller's own layout.
// That suits layers with too few channels to fill a vector, or to repay Winograd's transforms.
//
// This file cuts maps into blocks of pixels.
#pragma once

#include "rnn/buffers.h"
#include "simd/prefetch.h"

namespace fcl::FCL_TARGET::narrow {

// One block of each channel of a frame. An absent frame reads as zeros, and is not written.
template <class T>
struct Rows {
  Frame<T> frame;  // From the block's first pixel on.
  Index pixels;

  Index vectors() const { return ceil_div(pixels, kLanes); }
  Rows part(Index position, Index parts) const { return {frame.part(position, parts), pixels}; }

  FCL_INLINE Floats read(Index channel, Index vector) const {
    if (!frame.data) return Floats{};
    return load_lanes<float>(address(channel, vector), pixels - vector * kLanes,
                             frame.pixel_stride);
  }
  FCL_INLINE void write(Index channel, Index vector, Floats values) const {
    if (frame.data)
      store_lanes(address(channel, vector), values, pixels - vector * kLanes, frame.pixel_stride);
  }

  template <class Source>
  void assign(const Source source) const {
    const Rows rows = *this;  // A copy, which the stores cannot alias.
    for (Index channel = 0; rows.frame.data && channel < rows.frame.channels; ++channel) {
      rows.fetch_later(channel);
      source.fetch_later(channel);
      for (Index vector = 0; vector < rows.vectors(); ++vector)
        rows.write(channel, vector, source.read(channel, vector));
    }
  }
  void clear() const { assign(Rows{}); }

  // There may be more channels than the hardware can follow.
  FCL_INLINE void fetch_later(Index channel) const {
    prefetch<Cache::kL2, kBlockLines>(
        address_of(frame.data, channel * frame.channel_stride + 2 * kBlockFloats));
  }

 private:
  T* address(Index channel, Index vector) const {
    return frame.data + channel * frame.channel_stride + vector * kLanes * frame.pixel_stride;
  }
};

// Up to kBlockFloats consecutive pixels of one sample.
struct Block {
  Index sample;
  Range pixels;

  Index vectors() const { return ceil_div(pixels.size(), kLanes); }

  template <class T>
  Rows<T> of(Frame<T> frame) const {
    if (frame.data) frame.data += pixels.begin * frame.pixel_stride;
    return {frame, pixels.size()};
  }
  template <class T>
  Rows<T> of(const View<T, 3>& state) const {
    return of(frame_of(state, sample));
  }
  template <class T>
  Rows<T> of(const View<T, 4>& sequence, Index step) const {
    return of(frame_of(sequence, step, sample));
  }

  Rows<float> in_scratch(float* data, Index channels) const {
    return {{data, channels, kBlockFloats, 1}, pixels.size()};
  }

  // A block's (kSavedValues, C) rows are saved together.
  template <class T>
  Rows<T> saved(const Layer& layer, T* data, Index step) const {
    const Index rows = kSavedValues * layer.hidden_channels;
    const Index first = ((step * layer.batch + sample) * layer.pixels + pixels.begin) * rows;
    return {{data ? data + first : nullptr, rows, pixels.size(), 1}, pixels.size()};
  }
};

// Calls body(block) for one of `parts` parts of the batch.
template <class Body>
void for_each_block(const Layer& layer, Index part, Index parts, const Body& body) {
  const Index per_sample = ceil_div(layer.pixels, kBlockFloats);
  const Range blocks = nth_part({0, layer.batch * per_sample}, part, parts);
  for (Index block = blocks.begin; block < blocks.end; ++block) {
    const Index first = block % per_sample * kBlockFloats;
    body(Block{block / per_sample, {first, min(first + kBlockFloats, layer.pixels)}});
  }
}

inline View<float, 3> allocate_maps(Workspace& workspace, const Layer& layer, Index channels) {
  const Index stride = spread(layer.pixels);
  return {allocate<float>(workspace, layer.batch * channels * stride),
          {layer.batch, channels, layer.pixels},
          {channels * stride, stride, 1}};
}

}  // namespace fcl::FCL_TARGET::narrow
