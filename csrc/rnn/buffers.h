// The kernels' own layouts, and copies between them and the caller's arrays.
#pragma once

#include "rnn/transforms.h"
#include "runtime/workspace.h"
#include "simd/range.h"
#include "simd/transpose.h"

namespace fcl::FCL_TARGET {

// Rounds a stride up to an odd number of cache lines, so that its multiples use every cache set.
constexpr Index spread(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

// One sample's (channels, pixels) in a caller's array. Null data reads as zeros.
template <class T>
struct Frame {
  T* data;
  Index channels, channel_stride, pixel_stride;

  Strip<T> strip(Index plane, Range pixels) const {
    return {data + plane * kLanes * channel_stride + pixels.begin * pixel_stride,
            channels - plane * kLanes, channel_stride, pixels.size(), pixel_stride};
  }
  Frame<const float> read_only() const { return {data, channels, channel_stride, pixel_stride}; }
  // One of several equal parts of the channels, such as a gate.
  Frame part(Index position, Index parts) const {
    return {data + position * (channels / parts) * channel_stride, channels / parts, channel_stride,
            pixel_stride};
  }
};

template <class T>
Frame<T> frame_of(const View<T, 2>& array) {
  return {array.data, array.size[0], array.stride[0], array.stride[1]};
}

template <class T>
Frame<T> frame_of(const View<T, 3>& array, Index sample) {
  return {array.data + sample * array.stride[0], array.size[1], array.stride[1], array.stride[2]};
}

template <class T>
Frame<T> frame_of(const View<T, 4>& array, Index step, Index sample) {
  return {array.data + step * array.stride[0] + sample * array.stride[1], array.size[2],
          array.stride[2], array.stride[3]};
}

// Maps as (samples, planes, pixels, lanes): a plane holds one vector of channels at each pixel.
class Planes {
 public:
  Planes(Workspace& workspace, Index samples, Index planes, Index pixels)
      : planes_(planes),
        stride_(spread(pixels * kLanes)),
        data_(allocate<float>(workspace, samples * planes * stride_)) {}

  Index count() const { return planes_; }
  Index stride() const { return stride_; }
  Index sample_stride() const { return planes_ * stride_; }
  float* at(Index sample, Index plane, Index pixel = 0) const {
    return data_ + (sample * planes_ + plane) * stride_ + pixel * kLanes;
  }

  void clear(Index sample, Range pixels) const {
    for (Index plane = 0; plane < planes_; ++plane) {
      __builtin_memset(at(sample, plane, pixels.begin), 0, pixels.size() * kLanes * sizeof(float));
    }
  }

  void read(Index sample, Range pixels, const Frame<const float>& frame,
            Index first_plane = 0) const {
    if (frame.data == nullptr) return clear(sample, pixels);
    for (Index plane = 0; plane * kLanes < frame.channels; ++plane) {
      float* destination = at(sample, first_plane + plane, pixels.begin);
      read_columns(frame.strip(plane, pixels), [&](Index pixel, Floats values) FCL_LAMBDA {
        store(destination + pixel * kLanes, values);
      });
    }
  }

  void write(Index sample, Range pixels, const Frame<float>& frame, Index first_plane = 0) const {
    for (Index plane = 0; plane * kLanes < frame.channels; ++plane) {
      write_columns(frame.strip(plane, pixels), at(sample, first_plane + plane, pixels.begin),
                    kLanes);
    }
  }

 private:
  Index planes_, stride_;
  float* data_;
};

inline void clear_frame(const Frame<float>& frame, Range pixels) {
  for (Index channel = 0; channel < frame.channels; ++channel) {
    for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      frame.data[channel * frame.channel_stride + pixel * frame.pixel_stride] = 0;
    }
  }
}

struct Row {
  Index owner, index;
};

// A matrix at each point, as (owners, chunks, points, rows, columns of the chunk), so that products
// read their operands in the order in which they are stored, and never near another owner's.
// An owner is a thread or a team of them.
class PointMatrices {
 public:
  PointMatrices(Workspace& workspace, Index owners, Index points, Index rows, Index columns,
                Index chunk)
      : chunk_(chunk),
        row_stride_(chunk % 64 == 0 ? spread(chunk) : chunk),
        point_stride_(spread(rows * row_stride_)),
        chunk_stride_(points * point_stride_),
        owner_stride_(ceil_div(columns, chunk) * chunk_stride_),
        data_(allocate<float>(workspace, owners * owner_stride_)) {}

  Index chunk() const { return chunk_; }
  Index row_stride() const { return row_stride_; }
  Index point_stride() const { return point_stride_; }
  // The entry at the first point.
  float* at(Row row, Index column) const {
    return data_ + row.owner * owner_stride_ + column / chunk_ * chunk_stride_ +
           row.index * row_stride_ + column % chunk_;
  }

 private:
  Index chunk_, row_stride_, point_stride_, chunk_stride_, owner_stride_;
  float* data_;
};

}  // namespace fcl::FCL_TARGET
