// Reads and writes a strided matrix of up to kLanes rows as one vector for each column.
#pragma once

#include "simd/vectors.h"

namespace fcl::FCL_TARGET {

template <class T>
struct Strip {
  T* data;
  Index rows, row_stride, columns, column_stride;
};

// Calls take(column, vector) at least once for each column. Lanes past the last row are zero.
template <class Take>
FCL_INLINE void read_columns(const Strip<const float> strip, const Take& take) {
  Index done = 0;
  if (strip.column_stride == 1 && strip.columns >= kLanes) {
    // The last square overlaps the one before, unless single columns are cheaper.
    for (; strip.columns - done > kLanes / 4; done += kLanes) {
      const Index first = min(done, strip.columns - kLanes);
      Floats square[kLanes];
      unroll<kLanes>([&](auto row) FCL_LAMBDA {
        square[row] =
            row < strip.rows ? load(strip.data + row * strip.row_stride + first) : Floats{};
      });
      transpose(square);
      unroll<kLanes>([&](auto column) FCL_LAMBDA { take(first + column, square[column]); });
    }
  }
  for (; done < strip.columns; ++done) {
    take(done, load_lanes(strip.data + done * strip.column_stride, strip.rows, strip.row_stride));
  }
}

// Writes, or adds, the vectors of an array whose elements lie `stride` floats apart.
inline void write_columns(const Strip<float> strip, const float* vectors, Index stride,
                          bool add = false) {
  Index done = 0;
  for (; strip.row_stride == 1 && strip.rows >= kLanes && done < strip.columns; ++done) {
    float* const address = strip.data + done * strip.column_stride;
    const Floats values = load(vectors + done * stride);
    store(address, add ? load(address) + values : values);
  }
  for (; strip.column_stride == 1 && done + kLanes <= strip.columns; done += kLanes) {
    Floats square[kLanes];
    unroll<kLanes>([&](auto column)
                       FCL_LAMBDA { square[column] = load(vectors + (done + column) * stride); });
    transpose(square);
    unroll<kLanes>([&](auto row) FCL_LAMBDA {
      if (row >= strip.rows) return;
      float* address = strip.data + row * strip.row_stride + done;
      store(address, add ? load(address) + square[row] : square[row]);
    });
  }
  for (Index row = 0; row < min<Index>(strip.rows, kLanes); ++row) {
    for (Index column = done; column < strip.columns; ++column) {
      float& entry = strip.data[row * strip.row_stride + column * strip.column_stride];
      entry = add ? entry + vectors[column * stride + row] : vectors[column * stride + row];
    }
  }
}

}  // namespace fcl::FCL_TARGET
