#include "conv/gemm.h"

namespace fcl::FCL_TARGET::conv {
namespace {

// A GEMM, and where the next one's right operand lies.
struct Piece : Gemm {
  std::uintptr_t next_right;
};

constexpr int kDepthUnroll = 4;
constexpr Index kTransposedDepth = 96;  // 96 rows of both operands fill a 32 KB L1 cache.
constexpr Index kRowFraction =
    1 << 12;  // The fixed-point unit in which prefetches advance by rows.

// With 16 registers: 6 x 2 sums, 2 of `right` and 1 of `left`. With 32: 6 x 4, 4 and 1.
constexpr int vectors_in_registers(int rows) { return 4 * rows + 5 <= FCL_REGISTERS ? 4 : 2; }

template <bool Transposed, int Rows, int Vectors>
FCL_INLINE void micro_kernel(const Piece& piece, Index first_row, Index first_vector,
                             Lookahead& next_left, Lookahead& next_right) {
  const Index row_step = Transposed ? 1 : piece.left_stride;
  const Index depth_step = Transposed ? piece.left_stride : 1;
  const Index right_step = Transposed ? piece.right_stride : kPanelFloats;
  const Index sums_step = piece.sums_stride;
  const float* left = piece.left + first_row * row_step;
  const float* right = piece.right + first_vector * kLanes;
  float* destination = piece.sums + first_row * sums_step + first_vector * kLanes;
  unroll<Rows>([&](auto row) FCL_LAMBDA {
    prefetch<Cache::kL1, ceil_div(Vectors * kLanes, 16)>(address_of(destination, row * sums_step));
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
  for (Index count = piece.depth / kDepthUnroll; count > 0; --count) {
    next_left.fetch<Cache::kL2, (kLanes + 7) / 8>();
    if constexpr (Transposed) {
      prefetch<Cache::kL2, kPanelLines>(piece.next_right + next_right.address / kRowFraction *
                                                               right_step * sizeof(float));
      next_right.address += next_right.step;
    } else {
      next_right.fetch<Cache::kL2, 2 * kPanelLines>();  // Covers the operand in two passes or more.
    }
    unroll<kDepthUnroll>(multiply_add);
  }
#pragma GCC unroll 1
  for (Index count = piece.depth % kDepthUnroll; count > 0; --count) multiply_add(0);

  const auto for_each_sum = [&](const auto& body) FCL_LAMBDA {
    unroll<Rows * Vectors>([&](auto index) FCL_LAMBDA {
      const int row = index / Vectors, vector = index % Vectors;
      body(destination + row * sums_step + vector * kLanes, sums[row][vector]);
    });
  };
  if (piece.accumulate) {
    for_each_sum([](float* address, Floats sum)
                     FCL_LAMBDA { store(address, load(address) + sum); });
  } else {
    for_each_sum([](float* address, Floats sum) FCL_LAMBDA { store(address, sum); });
  }
}

template <bool Transposed, int Rows>
void gemm_rows(const Piece& piece, Range rows, Lookahead (&ahead)[2]) {
  constexpr int widest = vectors_in_registers(Rows);
  Lookahead next_left = ahead[0], next_right = ahead[1];
  const Index whole_vectors = piece.vectors / widest * widest;
  for (Index row = rows.begin; row < rows.end; row += Rows) {
#pragma GCC unroll 1
    for (Index vector = 0; vector < whole_vectors; vector += widest) {
      micro_kernel<Transposed, Rows, widest>(piece, row, vector, next_left, next_right);
    }
    unroll<widest - 1>([&](auto more) FCL_LAMBDA {
      constexpr int vectors = 1 + decltype(more){};
      if (piece.vectors - whole_vectors != vectors) return;
      micro_kernel<Transposed, Rows, vectors>(piece, row, whole_vectors, next_left, next_right);
    });
  }
  ahead[0] = next_left;
  ahead[1] = next_right;
}

template <bool Transposed>
void gemm_at_points(const Gemm& first, const PointStrides& strides, Index points) {
  using RowsFunction = void (*)(const Piece&, Range, Lookahead(&)[2]);
  static constexpr RowsFunction functions[kMr] = {
      gemm_rows<Transposed, 1>, gemm_rows<Transposed, 2>, gemm_rows<Transposed, 3>,
      gemm_rows<Transposed, 4>, gemm_rows<Transposed, 5>, gemm_rows<Transposed, 6>};
  const Index parts = ceil_div(first.rows, kMr);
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
      ceil_div(piece_depth * (Transposed ? kRowFraction : kPanelFloats * sizeof(float)), fetches);

  Piece piece{first, 0};
  for (Index point = 0; point < points; ++point) {
    piece.sums = first.sums + point * strides.sums;
    for (Index done = 0; done < first.depth; done += piece_depth) {
      piece.left = first.left + point * strides.left + done * first.left_stride;
      piece.right = first.right + point * strides.right + done * first.right_stride;
      piece.depth = min(piece_depth, first.depth - done);
      piece.accumulate = first.accumulate || done > 0;
      const bool is_last = done + piece_depth >= first.depth;
      const Index rows_ahead = is_last ? -done : piece_depth;
      const Index points_ahead = is_last && point + 1 < points;
      piece.next_right =
          address_of(piece.right, points_ahead * strides.right + rows_ahead * first.right_stride);
      Lookahead ahead[2] = {
          {address_of(piece.left, points_ahead * strides.left + rows_ahead * first.left_stride),
           left_step},
          {Transposed ? 0 : piece.next_right, right_step}};
      if (longer_rows > 0) functions[part_rows](piece, {0, longer_rows}, ahead);
      functions[part_rows - 1](piece, {longer_rows, first.rows}, ahead);
    }
  }
}

}  // namespace

void gemm(const Gemm& first, const PointStrides& strides, Index points) {
  gemm_at_points<false>(first, strides, points);
}

void gemm_transposed(const Gemm& first, const PointStrides& strides, Index points) {
  gemm_at_points<true>(first, strides, points);
}

}  // namespace fcl::FCL_TARGET::conv
