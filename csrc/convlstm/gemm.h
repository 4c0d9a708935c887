// The matrix product at one point: sums (rows, one block) += left (rows, depth) right (depth,
// block).
#pragma once

#include "convlstm/transforms.h"

namespace fcl::FCL_TARGET {

struct Product {
  const float* left;
  Index left_stride;  // Between its rows, or between its columns if it is stored transposed.
  const float* right;
  Index right_stride;
  float* sums;  // Its rows are kBlockFloats apart.
  Index rows, depth, vectors;
  bool accumulate;
  // How far ahead the next product's operands lie. They come from the shared cache or from
  // memory, so this product fetches them as it runs.
  Index left_ahead, right_ahead;
};

// Walks over memory that will be needed soon. It may point past a buffer: a prefetch never faults.
struct Lookahead {
  std::uintptr_t address;
  Index step;

  template <int Lines>
  FCL_INLINE void fetch() {
    unroll<Lines>([&](auto line) FCL_LAMBDA {
      __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line), 0, 2);
    });
    address += step;
  }
};

constexpr int kDepthUnroll = 4;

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
    next_left.fetch<(kLanes + 7) / 8>();
    next_right.fetch<kLanes / 4>();
    unroll<kDepthUnroll>(multiply_add);
  }
#pragma GCC unroll 1
  for (Index count = product.depth % kDepthUnroll; count > 0; --count) multiply_add(0);

  float* destination = product.sums + first_row * kBlockFloats + first_vector * kLanes;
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
void multiply_rows(const Product& product, Index first_row, Lookahead (&ahead)[2]) {
  constexpr int widest = vectors_in_registers(Rows);
  Lookahead next_left = ahead[0], next_right = ahead[1];
  for (Index vector = 0; vector < product.vectors; vector += widest) {
    const Index count = min<Index>(widest, product.vectors - vector);
    unroll<widest>([&](auto fewer) FCL_LAMBDA {
      constexpr int vectors = widest - decltype(fewer){};
      if constexpr (!Transposed || vectors == widest) {  // A weight gradient has whole blocks.
        if (count != vectors) return;
        multiply_in_registers<Transposed, Rows, vectors>(product, first_row, vector, next_left,
                                                         next_right);
      }
    });
  }
  ahead[0] = next_left;
  ahead[1] = next_right;
}

// Runs the product at each of `points` points. Unless Transposed, right_stride is kBlockFloats.
template <bool Transposed>
void multiply_at_points(Product product, Index points, Index sums_ahead) {
  using RowsFunction = void (*)(const Product&, Index, Lookahead(&)[2]);
  static constexpr RowsFunction functions[kRegisterRows] = {
      multiply_rows<Transposed, 1>, multiply_rows<Transposed, 2>, multiply_rows<Transposed, 3>,
      multiply_rows<Transposed, 4>, multiply_rows<Transposed, 5>, multiply_rows<Transposed, 6>};
  const Index parts = ceil_div(product.rows, kRegisterRows);
  const Index part_rows = product.rows / parts, longer_parts = product.rows % parts;

  const Index passes = parts * ceil_div(product.vectors, vectors_in_registers(part_rows));
  const Index fetches = max<Index>(passes * (product.depth / kDepthUnroll), 1);
  const Index left_floats = (Transposed ? product.depth : product.rows) * product.left_stride;
  const Index left_step = ceil_div(left_floats * sizeof(float), fetches);
  const Index right_step = Transposed
                               ? product.right_stride * sizeof(float)
                               : ceil_div(product.depth * kBlockFloats * sizeof(float), fetches);
  const auto address = [](const float* data, Index offset) {
    return reinterpret_cast<std::uintptr_t>(data) + offset * sizeof(float);
  };
  for (Index point = 0;;) {
    Lookahead ahead[2] = {{address(product.left, product.left_ahead), left_step},
                          {address(product.right, product.right_ahead), right_step}};
    const std::uintptr_t right_end =
        ahead[1].address + product.depth * product.right_stride * sizeof(float);
    for (Index part = 0, row = 0; part < parts; ++part) {
      const Index rows = part_rows + (part < longer_parts);
      functions[rows - 1](product, row, ahead);
      row += rows;
      if (ahead[1].address >= right_end) ahead[1].step = 0;
    }
    if (++point == points) break;
    product.left += product.left_ahead;
    product.right += product.right_ahead;
    product.sums += sums_ahead;
  }
}

}  // namespace fcl::FCL_TARGET
