// Small matrix products in two semirings: sum-product, and max-product in log space (Viterbi).
#pragma once

#include "crf/math/lanes.h"

namespace fcl::FCL_TARGET::crf {

struct SumProduct {
  static constexpr bool kSums = true;
  static constexpr double kZero = 0;
  // A tile is a quarter of the registers high. Three columns of sums, with three vectors of the
  // right matrix and a scalar of the left, then fill 16 registers.
  static constexpr int kTileWidth = 3;
  template <class V>
  static FCL_INLINE V step(V total, V left, V right, V) {
    return total + left * right;
  }
};

struct MaxProduct {
  static constexpr bool kSums = false;
  static constexpr double kZero = -kInfinity<double>;
  // Each step needs a temporary, and the factor of one needs a register too. With only 16
  // registers, that leaves room for two columns.
  static constexpr int kTileWidth = FCL_REGISTERS > 16 ? 3 : 2;
  // Some AMD cores run additions and maxima on the same units. Written as a multiply-add with a
  // factor of one, the addition goes to the other units.
  template <class V>
  static FCL_INLINE V step(V total, V left, V right, [[maybe_unused]] V one) {
#if defined(__FMA__)
    return max(total, left * one + right);
#else
    return max(total, left + right);
#endif
  }
};

// The entries are scalars in a product's left matrix, and vectors in the others.
template <class T>
struct Matrix {
  T* data;
  Index row_stride, column_stride;
};

template <class T>
struct Product {
  Matrix<const T> left, right;
  Matrix<T> result;
  Index height, depth, width;
};

// The micro-kernel's step: each total (i, j) of a tile takes in left(i) and right(j).
template <class Semiring, int Height, int Width, class V, class Left, class Right>
FCL_INLINE void update_tile(V (&totals)[Height * Width], const Left& left, const Right& right,
                            V one) {
  V columns[Width];
  unroll<Width>([&](auto j) FCL_LAMBDA { columns[j] = right(j); });
  unroll<Height>([&](auto i) FCL_LAMBDA {
    const V value = left(i);
    V* const row = totals + i * Width;
    unroll<Width>([&](auto j)
                      FCL_LAMBDA { row[j] = Semiring::step(row[j], value, columns[j], one); });
#if defined(__clang__) && defined(__AVX__) && FCL_VECTOR_BYTES == 32
    // Clang would load the next row's value early, and spill a total to make room for it.
    if constexpr (Height == 4 && Width == 3)
      __asm__ volatile("" : : "x"(row[0]), "x"(row[1]), "x"(row[2]));
#endif
  });
}

// Fills rows [first_row, end_row) of Width columns, Height rows at a time.
template <class Semiring, int Height, int Width, class T>
FCL_INLINE void multiply_tiles(const Product<T>& product, Index first_row, Index end_row,
                               Index column) {
  const auto [left, right, result, height, depth, width] = product;
  const volatile Vector<T> opaque_one = broadcast(T(1));  // Or the compiler would drop it.
  const Vector<T> one = opaque_one;
  for (Index row = first_row; row < end_row; row += Height) {
    Vector<T> totals[Height * Width];
    unroll<Height * Width>([&](auto at) FCL_LAMBDA { totals[at] = broadcast(T(Semiring::kZero)); });
    const T* scalars = left.data + row * left.row_stride;
    const T* vectors = right.data + column * right.column_stride;
    const Index scalar_stride = left.row_stride, vector_stride = right.column_stride;
    for (Index inner = 0; inner < depth; ++inner) {
      update_tile<Semiring, Height, Width>(
          totals, [&](int i) FCL_LAMBDA { return broadcast(scalars[i * scalar_stride]); },
          [&](int j) FCL_LAMBDA { return load(vectors + j * vector_stride); }, one);
      scalars += left.column_stride;
      vectors += right.row_stride;
    }
    const Matrix<T> out = result;
    unroll<Height * Width>([&](auto at) FCL_LAMBDA {
      store(out.data + (row + at / Width) * out.row_stride +
                (column + at % Width) * out.column_stride,
            totals[at]);
    });
  }
}

// Goes down a few columns at a time, so that their part of the right matrix stays in cache.
template <class Semiring, int Height, int Width, class T>
FCL_INLINE void multiply_columns(const Product<T>& product, Index first_row, Index end_row,
                                 Index column) {
  for (; column + Width <= product.width; column += Width) {
    // Two pairs of columns keep more sums in flight than three columns and then one.
    if (Width == 3 && column + 4 == product.width) break;
    multiply_tiles<Semiring, Height, Width>(product, first_row, end_row, column);
  }
  if constexpr (Width > 1) {
    multiply_columns<Semiring, Height, (Width > 4 ? Width / 2 : Width - 1)>(product, first_row,
                                                                            end_row, column);
  }
}

template <class Semiring, int Height = FCL_REGISTERS / 4, class T>
void multiply(const Product<T>& product, Index first_row = 0) {
  // Low tiles are wider, because it takes about eight sums in flight to hide their latency.
  constexpr int width = Height >= 4 ? Semiring::kTileWidth : 8 / Height;
  const Index end_row = product.height - (product.height - first_row) % Height;
  if (end_row > first_row) {
    multiply_columns<Semiring, Height, width>(product, first_row, end_row, 0);
  }
  if constexpr (Height > 1) {
    if (end_row < product.height) multiply<Semiring, Height / 2>(product, end_row);
  }
}

// result[i][j] = the sum over `rows` and lanes of left[row][i] * right[row][j], for i, j < size.
template <int Height, int Width, class T>
void multiply_over_lanes(const T* left, const T* right, Index rows, Index stride, Index size,
                         T* result, Index result_stride) {
  constexpr int lanes = kLanesOf<T>;
  for (Index next_i = 0; next_i < size; next_i += Height) {
    for (Index next_j = 0; next_j < size; next_j += Width) {
      // The last tiles overlap the ones before them.
      const Index i = min(next_i, size - Height), j = min(next_j, size - Width);
      Vector<T> totals[Height * Width] = {};
      for (Index row = 0; row < rows * stride; row += stride) {
        update_tile<SumProduct, Height, Width>(
            totals, [&](int at) FCL_LAMBDA { return load(left + row + (i + at) * lanes); },
            [&](int at) FCL_LAMBDA { return load(right + row + (j + at) * lanes); }, Vector<T>{});
      }
      unroll<Height * Width>([&](auto at) FCL_LAMBDA {
        result[(i + at / Width) * result_stride + j + at % Width] =
            across_lanes(totals[at], kSum)[0];
      });
    }
  }
}

}  // namespace fcl::FCL_TARGET::crf
