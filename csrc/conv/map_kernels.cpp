#include "conv/maps.h"
#include "simd/transpose.h"

namespace fcl::FCL_TARGET::conv {
namespace {

template <class T>
Strip<T> strip_of(const View<T, 3>& array, Index block, Range pixels) {
  return {array.data + block * kLanes * array.stride[1] + pixels.begin * array.stride[2],
          array.size[1] - block * kLanes, array.stride[1], pixels.size(), array.stride[2]};
}

// Channels-last arrays move to and from pixels in the lanes a vector of pixels at a time.
template <class T>
Index transposable_pixels(const View<T, 3>& array, Index count) {
  return array.stride[1] == 1 && array.size[1] >= kLanes ? count / kLanes * kLanes : 0;
}

template <class T>
Strip<T> strip_of_pixels(const View<T, 3>& array, Index offset) {
  return {array.data + offset, kLanes, array.stride[2], array.size[1], 1};
}

// Calls body(offset in the array, offset in the row, count) on each sample's share of some
// positions. Returns the end of the last one in the row.
template <class T, class Body>
FCL_INLINE Index for_each_sample_run(const Maps& maps, const View<T, 3>& array, Range positions,
                                     const Body& body) {
  const Index per_position = maps.layout.pixels_in_lanes ? kLanes : 1;
  const Index samples = min(maps.layout.slot_samples, array.size[0]);
  const Index end = min(positions.end * per_position, samples * maps.pixels);
  Index done = positions.begin * per_position;
  for (Index sample = done / maps.pixels; done < end; ++sample) {
    const Index pixel = done - sample * maps.pixels, count = min(maps.pixels - pixel, end - done);
    body(sample * array.stride[0] + pixel * array.stride[2], done, count);
    done += count;
  }
  return done;
}

FCL_INLINE void copy_values(const float* from, Index from_stride, float* to, Index to_stride,
                            Index count) {
  Index done = 0;
  if (from_stride == 1 && to_stride == 1) {
    for (; done + kLanes <= count; done += kLanes) store(to + done, load(from + done));
  }
#pragma GCC unroll 1
  for (; done < count; ++done) to[done * to_stride] = from[done * from_stride];
}

// For each of `Count` positions, the sum of the squares of each lane's values. It is zero only if
// they all are, even where their squares underflow.
template <int Count>
FCL_INLINE void sum_squares(const float* values, Index rows, Index stride, Floats* squares) {
  Floats sums[Count] = {};
  MaskOf<Floats> bits[Count] = {};
  for (Index row = 0; row < rows; ++row, values += stride) {
    unroll<Count>([&](auto index) FCL_LAMBDA {
      const Floats some = load(values + index * kLanes);
      sums[index] += some * some;
      bits[index] |= MaskOf<Floats>(some);
    });
  }
  unroll<Count>([&](auto index) FCL_LAMBDA {
    constexpr int kLeastNormal = 1 << 23;
    squares[index] =
        sums[index] + Floats(min(bits[index] & 0x7fffffff, MaskOf<Floats>{} + kLeastNormal));
  });
}

// The caller's channels are too many, and their stretches too short, for the hardware to follow.
template <class T>
FCL_INLINE void prefetch_block(const View<T, 3>& array, Index block, Range pixels) {
  if (array.stride[2] != 1) return;
  for (Index channel = block * kLanes; channel < min((block + 1) * kLanes, array.size[1]);
       ++channel) {
    for (Index pixel = pixels.begin; pixel < min(pixels.end, pixels.begin + 64); pixel += 16) {
      prefetch<Cache::kL2>(address_of(array.data, channel * array.stride[1] + pixel));
    }
  }
}

}  // namespace

Maps::Maps(Workspace& workspace, const Layout& layout, Index slots, Index channels, Index pixels,
           Index parts)
    : layout(layout),
      channels(channels),
      pixels(pixels),
      parts(parts),
      blocks(count_blocks(layout, channels)),
      positions(count_positions(layout, pixels)),
      stride(spread(positions * kLanes)) {
  // With pixels in the lanes, im2col loads whole panels from up to one row before or after.
  const Index margin = layout.pixels_in_lanes && slots ? stride + kPanelFloats : 0;
  data_ = allocate<float>(workspace, slots * rows() * stride + 2 * margin) + margin;
  norms_ = allocate<float>(workspace, layout.pixels_in_lanes ? 0 : slots * positions);
}

void Maps::read(Index slot, Range range, const View<const float, 3>& array, Index part) const {
  if (array.data && !layout.pixels_in_lanes) {
    for (Index block = 0; block < blocks; ++block) {
      prefetch_block(array, block + 1, range);
      read_columns(strip_of(array, block, range),
                   [to = at(slot, block * parts + part, range.begin)](Index pixel, Floats values)
                       FCL_LAMBDA { store(to + pixel * kLanes, values); });
    }
    return;
  }
  Index filled = range.begin * kLanes;
  if (array.data) {
    filled = for_each_sample_run(*this, array, range, [&](Index from, Index to, Index count) {
      float* const first = at(slot, part) + to;
      const Index step = parts * stride, whole = transposable_pixels(array, count);
      for (Index pixel = 0; pixel < whole; pixel += kLanes) {
        read_columns(strip_of_pixels(array, from + pixel * array.stride[2]),
                     [=](Index channel, Floats values)
                         FCL_LAMBDA { store(first + channel * step + pixel, values); });
      }
      for (Index channel = 0; whole < count && channel < channels; ++channel) {
        copy_values(array.data + from + channel * array.stride[1] + whole * array.stride[2],
                    array.stride[2], first + channel * step + whole, 1, count - whole);
      }
    });
  }
  for (Index block = 0; block < blocks; ++block) {
    __builtin_memset(at(slot, block * parts + part) + filled, 0,
                     (range.end * kLanes - filled) * sizeof(float));
  }
}

void Maps::write(Index slot, Range range, const View<float, 3>& array, Index part) const {
  if (array.data == nullptr) return;
  if (!layout.pixels_in_lanes) {
    for (Index block = 0; block < blocks; ++block) {
      prefetch_block(array, block + 1, range);
      write_columns(strip_of(array, block, range), at(slot, block * parts + part, range.begin),
                    kLanes);
    }
    return;
  }
  for_each_sample_run(*this, array, range, [&](Index to, Index from, Index count) {
    const float* const first = at(slot, part) + from;
    const Index step = parts * stride, whole = transposable_pixels(array, count);
    for (Index pixel = 0; pixel < whole; pixel += kLanes)
      write_columns(strip_of_pixels(array, to + pixel * array.stride[2]), first + pixel, step);
    for (Index channel = 0; whole < count && channel < channels; ++channel) {
      copy_values(first + channel * step + whole, 1,
                  array.data + to + channel * array.stride[1] + whole * array.stride[2],
                  array.stride[2], count - whole);
    }
  });
}

void Maps::write_zeros(Range range, const View<float, 3>& array) const {
  for (Index channel = 0; array.data && channel < array.size[1]; ++channel) {
    for_each_sample_run(*this, array, range, [&](Index first, Index, Index count) {
      float* const values = array.data + channel * array.stride[1] + first;
      for (Index index = 0; index < count; ++index) values[index * array.stride[2]] = 0;
    });
  }
}

void Maps::clear(Index slot, Range range) const {
  for (Index row = 0; row < rows(); ++row) {
    __builtin_memset(at(slot, row, range.begin), 0, range.size() * sizeof(Floats));
  }
}

void Maps::copy(Index slot, Range range, const Maps& source) const {
  for (Index row = 0; row < rows(); ++row) {
    __builtin_memcpy(at(slot, row, range.begin), source.at(slot, row, range.begin),
                     range.size() * sizeof(Floats));
  }
}

void Maps::add(Index slot, Range range, const Maps& source) const {
  for (Index row = 0; row < rows(); ++row) {
    float* const to = at(slot, row, range.begin);
    const float* const from = source.at(slot, row, range.begin);
    for (Index offset = 0; offset < range.size() * kLanes; offset += kLanes) {
      store(to + offset, load(to + offset) + load(from + offset));
    }
  }
}

void Maps::measure(Index slot, Range range) const {
  constexpr int kAtOnce = 4;  // Their sums and bits take half of 16 registers.
  const Index row_count = rows();
  const float* const values = at(slot, 0);
  float* const norms = norms_ + slot * positions;
  Index first = range.begin;
  for (; range.size() >= kLanes && first < range.end; first += kLanes) {
    const Index start = min(first, range.end - kLanes);  // The last square overlaps the one before.
    Floats squares[kLanes];
    unroll<kLanes / kAtOnce>([&](auto part) FCL_LAMBDA {
      sum_squares<kAtOnce>(values + (start + part * kAtOnce) * kLanes, row_count, stride,
                           squares + part * kAtOnce);
    });
    store(norms + start, magnitude(square_root(sums_of_lanes(squares))));
  }
  for (; first < range.end; ++first) {
    Floats squares;
    sum_squares<1>(values + first * kLanes, row_count, stride, &squares);
    norms[first] = __builtin_fabsf(__builtin_sqrtf(sum_of_lanes(squares)));
  }
  // The squares of smaller values than this underflow, so those are measured again, scaled up.
  constexpr float kTiny = 0x1p-52f, kScale = 0x1p76f;
  int has_tiny = 0;
  for (Index pixel = range.begin; pixel < range.end; ++pixel)
    has_tiny |= (norms[pixel] > 0) & (norms[pixel] < kTiny);
  for (Index pixel = range.begin; has_tiny && pixel < range.end; ++pixel) {
    if (!(norms[pixel] > 0 && norms[pixel] < kTiny)) continue;
    Floats squares{};
    for (Index row = 0; row < row_count; ++row) {
      const Floats scaled = load(values + row * stride + pixel * kLanes) * kScale;
      squares += scaled * scaled;
    }
    norms[pixel] = __builtin_sqrtf(sum_of_lanes(squares)) / kScale;
  }
}

ChannelValues::ChannelValues(Workspace& workspace, const Layout& layout,
                             const View<const float, 1>& array, Index channels, Index parts,
                             const Index* first_index) {
  const Index rows = count_blocks(layout, channels) * parts, stride = array.stride[0];
  data_ = allocate<float>(workspace, rows * kLanes);
  for (Index row = 0; row < rows; ++row) {
    const Index channel = row / parts * (layout.pixels_in_lanes ? 1 : kLanes);
    Floats values{};
    if (array.data) {
      const float* const first = array.data + (first_index[row % parts] + channel) * stride;
      values = layout.pixels_in_lanes ? broadcast(*first)
                                      : load_lanes(first, channels - channel, stride);
    }
    store(data_ + row * kLanes, values);
  }
}

ChannelSums::ChannelSums(Workspace& workspace, const Layout& layout, Index shares, Index channels,
                         Index parts)
    : layout_(layout),
      shares_(shares),
      channels_(channels),
      parts_(parts),
      rows_(count_blocks(layout, channels) * parts),
      data_(allocate<double>(workspace, shares * rows_ * kLanes)) {
  __builtin_memset(data_, 0, shares * rows_ * kLanes * sizeof(double));
}

void ChannelSums::write(const View<float, 1>& array, const Index* first_index) const {
  const Index lanes = layout_.pixels_in_lanes ? kLanes : 1;  // Of one channel.
  for (Index part = 0; array.data && part < parts_; ++part) {
    for (Index channel = 0; channel < channels_; ++channel) {
      const Index row = channel * lanes / kLanes * parts_ + part, first = channel * lanes % kLanes;
      double total = 0;
      for (Index share = 0; share < shares_; ++share) {
        const double* const sums = data_ + (share * rows_ + row) * kLanes + first;
        for (Index lane = 0; lane < lanes; ++lane) total += sums[lane];
      }
      array.data[(first_index[part] + channel) * array.stride[0]] = static_cast<float>(total);
    }
  }
}

}  // namespace fcl::FCL_TARGET::conv
