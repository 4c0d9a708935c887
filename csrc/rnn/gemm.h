// The matrix product at one point: sums (rows, one block) += left (rows, depth) right (depth,
// block).
#pragma once

#include "rnn/transforms.h"
#include "simd/prefetch.h"
#include "simd/range.h"

namespace fcl::FCL_TARGET {

struct Product {
  const float* left;
  Index left_stride;  // Between its rows, or between its columns if it is stored transposed.
  const float* right;
  Index right_stride;
  float* sums;  // Its rows are kBlockFloats apart.
  Index rows, depth, vectors;
  bool accumulate;
  std::uintptr_t next_right = 0;
};

struct PointStrides {
  Index left, right, sums;
};

constexpr int kDepthUnroll = 4;
constexpr Index kTransposedDepth = 96;   // So that both operands stay in a 32 KB L1 cache.
constexpr Index kRowFraction = 1 << 12;  // Rows with gaps between them are counted in fixed point.

// With 16 registers: 6 x 2 sums, 2 of `right` and 1 of `left`. With 32: 6 x 4, 4 and 1.
constexpr int vectors_in_registers(int rows) { return 4 * rows + 5 <= FCL_REGISTERS ? 4 : 2; }

template <bool Transposed, int Rows, int Vectors>
FCL_INLINE void multiply_in_registers(const Product& product, Index first_row, Index first_vector,
                                      Lookahead& next_left, Lookahead& next_right) {
  const Index row_step = Transposed ? 1 : product.left_stride;
  const Index depth_step = Transposed ? product.left_stride : 1;
  const Index right_step = Transposed ? product.right_stride : kBlockFloats;
  const float* left = product.left + first_row * row_step;
  const float* right = product.right + first_vector * kLanes;
  float* destination = product.sums + first_row * kBlockFloats + first_vector * kLanes;
  unroll<Rows>([&](auto row) FCL_LAMBDA {
    prefetch<Cache::kL1, ceil_div(Vectors * kLanes, 16)>(
        address_of(destination, row * kBlockFloats));
  });
  Floats sums[Rows][Vectors] = {};
  const auto multiply_add = [&](auto) FCL_LAMBDA {
    Floats weights[Vectors];
    unroll<Vectors>([&](auto vector)
                        FCL_LAMBDA { weights[vector] = load(right + vector * kLanes); });
    unroll<Rows>([&](auto row) FCL_LAMBDA {
      const Floats value = broadcast(left[row * row_step]);
      unroll<Vectors>([&](auto vector)
                          FCL_LAMBDA { sums[row][vector] += value * weights[vector]; });
    });
    left += depth_step;
    right += right_step;
  };
  for (Index count = product.depth / kDepthUnroll; count > 0; --count) {
    next_left.fetch<Cache::kL2, (kLanes + 7) / 8>();
    if constexpr (Transposed) {
      prefetch<Cache::kL2, kBlockLines>(product.next_right + next_right.address / kRowFraction *
                                                                 right_step * sizeof(float));
      next_right.address += next_right.step;
    } else {
      next_right.fetch<Cache::kL2, 2 * kBlockLines>();  // Enough for as few as two passes.
    }
    unroll<kDepthUnroll>(multiply_add);
  }
#pragma GCC unroll 1
  for (Index count = product.depth % kDepthUnroll; count > 0; --count) multiply_add(0);

  const auto for_each_sum = [&](const auto& body) FCL_LAMBDA {
    unroll<Rows * Vectors>([&](auto index) FCL_LAMBDA {
      const int row = index / Vectors, vector = index % Vectors;
      body(destination + row * kBlockFloats + vector * kLanes, sums[row][vector]);
    });
  };
  if (product.accumulate) {
    for_each_sum([](float* address, Floats sum)
                     FCL_LAMBDA { store(address, load(address) + sum); });
  } else {
    for_each_sum([](float* address, Floats sum) FCL_LAMBDA { store(address, sum); });
  }
}

template <bool Transposed, int Rows>
void multiply_rows(const Product& product, Range rows, Lookahead (&ahead)[2]) {
  constexpr int widest = vectors_in_registers(Rows);
  Lookahead next_left = ahead[0], next_right = ahead[1];
  const Index whole_vectors = product.vectors / widest * widest;
  for (Index row = rows.begin; row < rows.end; row += Rows) {
#pragma GCC unroll 1
    for (Index vector = 0; vector < whole_vectors; vector += widest) {
      multiply_in_registers<Transposed, Rows, widest>(product, row, vector, next_left, next_right);
    }
    if constexpr (!Transposed) {  // A weight gradient has whole blocks.
      unroll<widest - 1>([&](auto more) FCL_LAMBDA {
        constexpr int vectors = 1 + decltype(more){};
        if (product.vectors - whole_vectors != vectors) return;
        multiply_in_registers<Transposed, Rows, vectors>(product, row, whole_vectors, next_left,
                                                         next_right);
      });
    }
  }
  ahead[0] = next_left;
  ahead[1] = next_right;
}

// Runs the product at each of `points` points. Unless Transposed, right_stride is kBlockFloats.
template <bool Transposed>
void multiply_at_points(const Product& first, const PointStrides& strides, Index points) {
  using RowsFunction = void (*)(const Product&, Range, Lookahead(&)[2]);
  static constexpr RowsFunction functions[kRegisterRows] = {
      multiply_rows<Transposed, 1>, multiply_rows<Transposed, 2>, multiply_rows<Transposed, 3>,
      multiply_rows<Transposed, 4>, multiply_rows<Transposed, 5>, multiply_rows<Transposed, 6>};
  const Index parts = ceil_div(first.rows, kRegisterRows);
  const Index part_rows = first.rows / parts, longer_rows = first.rows % parts * (part_rows + 1);
  const Index pieces = Transposed ? ceil_div(first.depth, kTransposedDepth) : 1;
  const Index piece_depth = min(round_up(ceil_div(first.depth, pieces), kDepthUnroll), first.depth);

  // The operands come from the shared cache or from memory, so each piece fetches the next one's,
  // at an even pace.
  const Index passes = parts * ceil_div(first.vectors, vectors_in_registers(part_rows));
  const Index fetches = max<Index>(passes * (piece_depth / kDepthUnroll), 1);
  const Index left_floats = (Transposed ? piece_depth : first.rows) * first.left_stride;
  const Index left_step = ceil_div(left_floats * sizeof(float), fetches);
  const Index right_step =
      ceil_div(piece_depth * (Transposed ? kRowFraction : kBlockFloats * sizeof(float)), fetches);

  Product product = first;
  for (Index point = 0; point < points; ++point) {
    product.sums = first.sums + point * strides.sums;
    for (Index done = 0; done < first.depth; done += piece_depth) {
      product.left = first.left + point * strides.left + done * first.left_stride;
      product.right = first.right + point * strides.right + done * first.right_stride;
      product.depth = min(piece_depth, first.depth - done);
      product.accumulate = first.accumulate || done > 0;
      const bool is_last = done + piece_depth >= first.depth;
      const Index rows_ahead = is_last ? -done : piece_depth;
      const Index points_ahead = is_last && point + 1 < points;
      product.next_right =
          address_of(product.right, points_ahead * strides.right + rows_ahead * first.right_stride);
      Lookahead ahead[2] = {
          {address_of(product.left, points_ahead * strides.left + rows_ahead * first.left_stride),
           left_step},
          {Transposed ? 0 : product.next_right, right_step}};
      if (longer_rows > 0) functions[part_rows](product, {0, longer_rows}, ahead);
      functions[part_rows - 1](product, {longer_rows, first.rows}, ahead);
    }
  }
}

inline void multiply(const Product& product) { multiply_at_points<false>(product, {}, 1); }

}  // namespace fcl::FCL_TARGET
