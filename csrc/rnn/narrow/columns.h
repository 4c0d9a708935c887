// The operands of a block's direct product, whose depth has a row for each channel and tap.
#pragma once

#include "rnn/narrow/blocks.h"

namespace fcl::FCL_TARGET::narrow {

// Rows at a time: 16 KB with eight lanes, which stay in the L1 cache.
constexpr Index kDepth = 128;

class Columns {
 public:
  // A `direction` of -1 mirrors the taps, as the transposed convolution does.
  Columns(const Layer& layer, int direction, Index threads, Workspace& workspace)
      : layer_(layer),
        direction_(direction),
        padded_pixels_(round_up(layer.pixels, kBlockFloats)),
        offsets_(allocate<Index>(workspace, layer.taps)),
        coordinates_(allocate<std::int32_t>(workspace, kAxes * padded_pixels_)),
        masks_(allocate<Mask>(workspace, threads * layer.taps * kBlockVectors)),
        rows_(allocate<float>(workspace, threads * kDepth * kBlockFloats)) {
    for_each_index(layer.kernel, [&](Index tap, const Index(&at)[kAxes]) {
      offsets_[tap] =
          (shift(0, at[0]) * layer.map[1] + shift(1, at[1])) * layer.map[2] + shift(2, at[2]);
    });
    for (int axis = 0; axis < kAxes; ++axis) {
      for (Index pixel = layer.pixels; pixel < padded_pixels_; ++pixel)
        coordinates_[axis * padded_pixels_ + pixel] = -kMostNarrowPixels;
    }
    for_each_index(layer.map, [&](Index pixel, const Index(&at)[kAxes]) {
      for (int axis = 0; axis < kAxes; ++axis)
        coordinates_[axis * padded_pixels_ + pixel] = at[axis];
    });
  }

  // Finds the pixels at which each tap lies on the map. Call it before fill().
  void begin(const Block& block, Index worker) const {
    for (Index vector = 0; vector < kBlockVectors; ++vector) {
      const auto inside = [&](int axis, Index tap) FCL_LAMBDA {
        const auto* own =
            coordinates_ + axis * padded_pixels_ + block.pixels.begin + vector * kLanes;
        const Mask position = load(own) + static_cast<std::int32_t>(shift(axis, tap));
        return (position >= 0) & (position < static_cast<std::int32_t>(layer_.map[axis]));
      };
      Mask* mask = masks_ + worker * layer_.taps * kBlockVectors + vector;
      for (Index depth = 0; depth < layer_.kernel[0]; ++depth) {
        for (Index height = 0; height < layer_.kernel[1]; ++height) {
          const Mask line = inside(0, depth) & inside(1, height);
          for (Index width = 0; width < layer_.kernel[2]; ++width, mask += kBlockVectors)
            *mask = line & inside(2, width);
        }
      }
    }
  }

  // Gives at most kDepth of the frame's rows, kBlockFloats apart.
  template <class T>
  const float* fill(const Frame<T> frame, const Block& block, Range rows, Index worker) const {
    const Index taps = layer_.taps, pixels = layer_.pixels;
    const Mask* const masks = masks_ + worker * taps * kBlockVectors;
    float* const first_row = rows_ + worker * kDepth * kBlockFloats;
    // Whole vectors may stray into a neighbouring channel, but not out of the frame.
    const Index extent = (frame.channels - 1) * frame.channel_stride + pixels;
    const Index last_whole = frame.pixel_stride == 1 ? extent - kBlockFloats : -1;
    Index channel_start = rows.begin / taps * frame.channel_stride, tap = rows.begin % taps;
    for (float* row = first_row; row < first_row + rows.size() * kBlockFloats;
         row += kBlockFloats) {
      const Index first_pixel = block.pixels.begin + offsets_[tap],
                  at = channel_start + first_pixel;
      const float* source = row;
      if (at >= 0 && at <= last_whole) {
        source = frame.data + at;
      } else {
        for (Index lane = max<Index>(-first_pixel, 0);
             lane < min(kBlockFloats, pixels - first_pixel); ++lane) {
          row[lane] = frame.data[channel_start + (first_pixel + lane) * frame.pixel_stride];
        }
      }
      unroll<kBlockVectors>([&](auto vector) FCL_LAMBDA {
        const Mask bits =
            Mask(load(source + vector * kLanes)) & masks[tap * kBlockVectors + vector];
        store(row + vector * kLanes, Floats(bits));
      });
      if (++tap < taps) continue;
      prefetch<Cache::kL2, kBlockLines>(address_of(frame.data, at + 2 * kBlockFloats));
      tap = 0;
      channel_start += frame.channel_stride;
    }
    return first_row;
  }

 private:
  using Mask = MaskOf<Floats>;

  Index shift(int axis, Index tap) const {
    return direction_ * (tap - (layer_.kernel[axis] - 1) / 2);
  }

  template <class Body>
  static void for_each_index(const Index (&sizes)[kAxes], const Body& body) {
    Index index = 0;
    for (Index depth = 0; depth < sizes[0]; ++depth) {
      for (Index height = 0; height < sizes[1]; ++height) {
        for (Index width = 0; width < sizes[2]; ++width) body(index++, {depth, height, width});
      }
    }
  }

  const Layer& layer_;
  const int direction_;
  const Index padded_pixels_;
  Index* const offsets_;             // Of each tap, in pixels.
  std::int32_t* const coordinates_;  // (axes, pixels). Past the last pixel, they are far outside.
  Mask* const masks_;                // (workers, taps, one block)
  float* const rows_;
};

// Calls body(rows) on equal pieces of `count` rows. Each but the last is whole blocks of them.
template <class Body>
FCL_INLINE void for_each_piece(Index count, const Body& body) {
  const Index length =
      round_up(ceil_div(count, max<Index>(ceil_div(count, kDepth), 1)), kBlockFloats);
  for (Index first = 0; first < count; first += length)
    body(Range{first, min(first + length, count)});
}

// Calls body(gate_channel, frame_channel, tap, weight) on both arrays, where present. The frame's
// channels are those of h, then those of x.
template <class T, class Body>
void for_each_weight(const Layer& layer, const View<T, 3>& weight_hh, const View<T, 3>& weight_ih,
                     const Body& body) {
  const auto visit = [&](const View<T, 3> weight, Index first_channel) {
    for (Index gate = 0; weight.data && gate < weight.size[0]; ++gate) {
      for (Index tap = 0; tap < weight.size[2]; ++tap) {
        T* const row = weight.data + gate * weight.stride[0] + tap * weight.stride[2];
        for (Index channel = 0; channel < weight.size[1]; ++channel)
          body(gate, first_channel + channel, tap, row[channel * weight.stride[1]]);
      }
    }
  };
  visit(weight_hh, 0);
  visit(weight_ih, layer.hidden_channels);
}

}  // namespace fcl::FCL_TARGET::narrow
