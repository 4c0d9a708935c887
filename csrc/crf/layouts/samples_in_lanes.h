// A vector's count of samples a row, for few labels and one tree. It transposes a block of the
// caller's arrays at a time, to or from a plane. The methods are those of LabelsInLanes.
#pragma once

#include "crf/layouts/block.h"

namespace fcl::FCL_TARGET::crf {

class SamplesInLanes {
 public:
  using Scalar = float;
  static constexpr int kSamples = kLanes;

  SamplesInLanes(const Call<float>& call, bool reads)
      : structure_(call.structure),
        positions_(call.plan.positions),
        input_(allocate<float>(
            call.workspace, reads * structure_.nodes * call.plan.block_rows * call.plan.row_size)),
        present_stride_(structure_.mask ? call.plan.block_rows : 0),
        present_(allocate<Samples>(call.workspace,
                                   call.plan.block_rows + structure_.nodes * present_stride_)) {}

  static FCL_INLINE Floats labels(Index at) { return broadcast(float(int(at / kLanes))); }

  template <class Combine>
  static FCL_INLINE Floats across_labels(Floats values, Combine) {
    return values;
  }

  static FCL_INLINE bool is_whole(Samples samples) {
    return __builtin_expect(samples == kAll, true);
  }

  static FCL_INLINE Floats select(Samples samples, Floats chosen, Floats other) {
    if (is_whole(samples)) return chosen;
    const Vector<Samples> bits = broadcast(Samples(1)) << lane_numbers<Samples>();
    return (bits & samples) != 0 ? chosen : other;
  }

  static FCL_INLINE void add_to_totals(double* totals, Floats values) {
    typedef double Wide __attribute__((vector_size(kLanes * sizeof(double)), aligned(8)));
    *reinterpret_cast<Wide*>(totals) += __builtin_convertvector(values, Wide);
  }
  static FCL_INLINE Floats per_sample(const float* values) { return load(values); }

  FCL_INLINE void spread(const float* scores, const float*, float* row) const {
    for (Index label = 0; label < structure_.label_count; ++label) {
      store(row + label * kLanes, broadcast(scores[label]));
    }
  }

  template <class Size>
  static FCL_INLINE void add_table_row(const float* table, const float* parent_labels, float* row,
                                       Size row_size) {
    const Index size = row_size / kLanes;
    const Floats parents = load(parent_labels);
    if (size <= 4) {  // Choosing among so few rows is quicker than transposing them.
      for (Index label = 0; label < size; ++label, row += kLanes) {
        Floats scores{};
        for (Index parent = 0; parent < size; ++parent) {
          scores = parents == float(parent) ? broadcast(table[parent * size + label]) : scores;
        }
        store(row, load(row) + scores);
      }
      return;
    }
    const auto starts = __builtin_convertvector(max(parents, Floats{}), MaskOf<Floats>) * int(size);
    for (Index first = 0; first < size; first += kLanes) {
      Floats scores[kLanes];
      unroll<kLanes>([&](auto lane)
                         FCL_LAMBDA { scores[lane] = load(table + starts[int(lane)] + first); });
      transpose(scores);
      unroll<kLanes>([&](auto label) FCL_LAMBDA {
        if (first + label >= size) return;
        float* vector = row + (first + label) * kLanes;
        store(vector, load(vector) + (parents < 0 ? Floats{} : scores[label]));
      });
    }
  }

  void begin_block(const Block& block) {
    const Index nodes = structure_.nodes;
    first_row_ = block.rows.begin;
    for (Index row = block.rows.begin; row < block.rows.end; ++row) {
      const Index count = samples_in(row);
      Samples* present = present_ + row - first_row_;
      *present = kAll >> (kLanes - count);
      for (Index node = 0; structure_.mask && node < nodes; ++node) {
        const std::uint8_t* mask = structure_.mask + row * kLanes * nodes + node;
        Samples bits = 0;
        for (int lane = 0; lane < count; ++lane) bits |= Samples(mask[lane * nodes] != 0) << lane;
        present[node * present_stride_] = bits;
      }
    }
  }

  FCL_INLINE Samples present(Index row, Index node) const {
    return present_[node * present_stride_ + row - first_row_];
  }

  FCL_OUTLINE void read_from(const Block& block, const float* array) const {
    const bool restricted = structure_.mask || structure_.num_labels;
    for (Index row = block.rows.begin; row < block.rows.end; ++row) {
      transpose_row<true>(block, row, array, input_);
      for (Index node = 0; restricted && node < structure_.nodes; ++node) {
        restrict_labels(row, node, input_ + place(block, row, node));
      }
    }
  }

  FCL_INLINE const float* read(const Edge& edge, float*) const { return input_ + edge.place; }
  static FCL_INLINE Floats pad(Floats values, Index) { return values; }

  void begin_writing(const Block&, float*) const {}

  template <class Size, class Value>
  static FCL_INLINE void write(float*, const Edge&, Size, const Value&) {}

  FCL_OUTLINE void end_writing(const Block& block, float* array, const float* plane) const {
    for (Index row = block.rows.begin; array && row < block.rows.end; ++row) {
      transpose_row<false>(block, row, array, plane);
    }
  }

  template <class Semiring>
  static FCL_INLINE void send_up(const PaddedTable<float>& table, const float* rows, float* results,
                                 Index count, Index stride) {
    send<Semiring>({table.data, table.stride, 1}, table.size, rows, results, count, stride);
  }

  static FCL_INLINE void send_down(const PaddedTable<float>& table, const float* rows,
                                   float* results, Index count, Index stride) {
    send<SumProduct>({table.data, 1, table.stride}, table.size, rows, results, count, stride);
  }

  static FCL_INLINE void pair(const PaddedTable<float>& table, const float* parents,
                              const float* children, float* pairs, Index count, Index stride) {
    const auto product = table.size >= 4   ? multiply_over_lanes<4, 3, float>
                         : table.size >= 2 ? multiply_over_lanes<2, 2, float>
                                           : multiply_over_lanes<1, 1, float>;
    product(parents, children, count, stride, table.size, pairs, table.stride);
  }

 private:
  static constexpr Samples kAll = (Samples(1) << kLanes) - 1;

  FCL_INLINE Index samples_in(Index row) const {
    return min<Index>(kLanes, structure_.batch - row * kLanes);
  }

  // Spare lanes repeat the last sample.
  template <class Value>
  FCL_INLINE Value* sample_in(Value* array, Index row, int lane) const {
    const Index sample = min(row * kLanes + lane, structure_.batch - 1);
    return array + sample * structure_.nodes * structure_.label_count;
  }

  FCL_INLINE Index place(const Block& block, Index row, Index node) const {
    const Index position = positions_[node] * block.step_rows + row - block.rows.begin;
    return position * structure_.label_count * kLanes;
  }

  template <class Semiring>
  static FCL_INLINE void send(Matrix<const float> table, Index size, const float* rows,
                              float* results, Index count, Index stride) {
    multiply<Semiring>(Product<float>{
        table, {rows, kLanes, stride}, {results, kLanes, stride}, size, size, count});
  }

  // Copies a row's samples from `array` to `plane` (Reading), or back. A square of the array may
  // span several nodes.
  template <bool Reading, class Array, class Plane>
  FCL_INLINE void transpose_row(const Block& block, Index row, Array* array, Plane* plane) const {
    const Index size = structure_.label_count, length = structure_.nodes * size;
    const Index count = samples_in(row), step_size = block.step_rows * size * kLanes;
    Array* samples[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) samples[lane] = sample_in(array, row, lane);
    plane += (row - block.rows.begin) * size * kLanes;
    const Index* position = positions_;
    Plane *vector = nullptr, *node_end = nullptr;
    const auto next_vector = [&]() FCL_LAMBDA {
      if (vector == node_end) {
        vector = plane + *position++ * step_size;
        node_end = vector + size * kLanes;
      }
      return (vector += kLanes) - kLanes;
    };
    Index at = 0;
    for (; at + kLanes <= length; at += kLanes) {
      if constexpr (Reading) {
        transpose_square([&](int lane) FCL_LAMBDA { return samples[lane] + at; },
                         [&](int) FCL_LAMBDA { return next_vector(); });
      } else {
        Floats square[kLanes];
        unroll<kLanes>([&](auto lane) FCL_LAMBDA { square[lane] = load(next_vector()); });
        transpose(square);
        unroll<kLanes>([&](auto lane) FCL_LAMBDA {
          if (lane < count) store(samples[lane] + at, square[lane]);
        });
      }
    }
    for (; at < length; ++at) {
      Plane* lanes = next_vector();
      if constexpr (Reading) {
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = samples[lane][at];
      } else {
        for (int lane = 0; lane < count; ++lane) samples[lane][at] = lanes[lane];
      }
    }
  }

  // Absent samples get scores of zero, so that whatever they held goes no further.
  FCL_INLINE void restrict_labels(Index row, Index node, float* scores) const {
    const Samples samples = present(row, node);
    const Index count = count_of_labels(structure_, node);
    fill_row(scores + count * kLanes, (structure_.label_count - count) * kLanes, -kInfinity<float>);
    for (Index at = 0; samples != kAll && at < structure_.label_count * kLanes; at += kLanes) {
      store(scores + at, select(samples, load(scores + at), Floats{}));
    }
  }

  const Structure structure_;
  const Index* const positions_;
  float* const input_;  // A plane.
  const Index present_stride_;
  Samples* const present_;  // [node][row of the block]
  Index first_row_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
