// The two ways to lay a row out in vectors. The passes are written once, for either.
//
// A row is `width()` vectors. `Samples` has a bit for each of the row's samples.
#pragma once

#include "tree_crf/table.h"

namespace fcl::FCL_TARGET::crf {

using Samples = std::uint32_t;

struct Range {
  Index first, end;
};

FCL_INLINE Range rows_of(const Structure& structure, const Block& block, const Step& step) {
  if (structure.own_trees) return {step.sample, step.sample + 1};
  return {block.first_row, block.end_row};
}

// The labels that a node may take: those below its count, or when clamped only the given one.
FCL_INLINE Range label_range(const Structure& structure, bool clamp, Index sample, Index node) {
  const Index label = clamp ? structure.labels[sample * structure.nodes + node] : kUnknownLabel;
  if (label != kUnknownLabel) return {label, label + 1};
  return {0, structure.num_labels ? structure.num_labels[node] : structure.label_count};
}

// One sample a row, for any problem. It reads and writes the caller's arrays in place.
template <class T>
class LabelsInLanes {
 public:
  using Scalar = T;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kSamples = 1;

  // `output` is where marginals go, if any.
  LabelsInLanes(const Call<T>& call, bool clamp, T* output)
      : structure_(call.structure),
        clamp_(clamp),
        width_(call.plan.row_size / kLanes),
        size_(structure_.batch * structure_.nodes * structure_.label_count),
        emissions_(call.scores.emissions),
        output_(output),
        buffer_(allocate<T>(call.workspace, call.plan.row_size)),
        caps_(allocate<T>(call.workspace, call.plan.row_size)),
        // Rows that start before this may be read whole, running on into the next.
        whole_rows_end_(size_ - call.plan.row_size),
        unrestricted_(!clamp && !structure_.num_labels) {
    for (Index at = 0; at < call.plan.row_size; ++at) {
      caps_[at] = at < structure_.label_count ? kInfinity<T> : -kInfinity<T>;
    }
  }

  FCL_INLINE Index width() const { return width_; }
  static FCL_INLINE Index offset(Index label, int) { return label; }
  static FCL_INLINE V labels(Index vector) { return lane_numbers<T>() + T(vector * kLanes); }

  template <class Combine>
  static FCL_INLINE V across_labels(V values, Combine combine) {
    return across_lanes(values, combine);
  }

  // The passes skip a row without samples, so there is nothing to choose.
  static FCL_INLINE V select(Samples, V chosen, V) { return chosen; }

  static FCL_INLINE void add_to_totals(double* totals, V values) { *totals += values[0]; }
  static FCL_INLINE V per_sample(const T* values) { return broadcast(*values); }

  // Makes a row of a score per label.
  FCL_INLINE void spread(const T* scores, T* row) const {
    const Index size = structure_.label_count;
    for (Index vector = 0; vector < width(); ++vector) {
      const Index at = vector * kLanes;
      store(row + at, load_padded(scores + at, size - at, scores + size));
    }
  }

  // Adds the table's row for each sample's parent label to `row`. A label of -1 adds nothing.
  static FCL_INLINE void add_table_row(const T* table, const T* limit, Index size,
                                       const T* parent_labels, T* row) {
    const Index parent = Index(*parent_labels);
    for (Index at = 0; parent >= 0 && at < size; at += kLanes) {
      store(row + at, load(row + at) + load_padded(table + parent * size + at, size - at, limit));
    }
  }

  void begin_block(const Block&) {}
  void end_block(const Block&) {}

  FCL_INLINE Samples present(Index row, Index node) const {
    return !structure_.mask || structure_.mask[row * structure_.nodes + node];
  }

  FCL_INLINE void prefetch_node(Index row, Index node) const {
    prefetch(emissions_ + place(row, node), structure_.label_count);
    if (output_) prefetch(output_ + place(row, node), structure_.label_count);
  }

  // Mostly saves the copy that `emissions` makes. The row's vectors must then go through `pad`.
  FCL_INLINE const T* unpadded_emissions(Index row, Index node) const {
    const Index at = place(row, node);
    return (unrestricted_ & (at <= whole_rows_end_)) ? emissions_ + at : emissions(row, node);
  }

  // Also turns NaN into +inf.
  FCL_INLINE V pad(V values, Index at) const { return min(values, load(caps_ + at)); }

  // Valid until the next call.
  __attribute__((noinline)) const T* emissions(Index row, Index node) const {
    const Index size = structure_.label_count;
    const T* source = emissions_ + place(row, node);
    if (size == width() * kLanes && unrestricted_) return source;
    const Range range = label_range(structure_, clamp_, row, node);
    for (Index vector = 0; vector < width(); ++vector) {
      const Index at = vector * kLanes;
      V values = load_padded(source + at, size - at, emissions_ + size_);
      if (range.end - range.first < size) {
        const V label = labels(vector);
        values = ((label >= T(range.first)) & (label < T(range.end))) ? values
                                                                      : broadcast(-kInfinity<T>);
      }
      store(buffer_ + at, values);
    }
    return buffer_;
  }

  FCL_INLINE V marginal(Index row, Index node, Index vector) const {
    const Index at = vector * kLanes, count = structure_.label_count - at;
    return load_padded<T>(output_ + place(row, node) + at, count, output_ + size_, 0);
  }

  FCL_INLINE void set_marginal(Index row, Index node, Index vector, V values) const {
    const Index at = vector * kLanes;
    store_first(output_ + place(row, node) + at, values, structure_.label_count - at);
  }

  // Sums or maximises over the child's labels, for `count` rows that lie `stride` apart.
  template <class Semiring>
  void send_up(const Table<T>& table, const T* rows, T* results, Index count, Index stride) const {
    multiply<Semiring>(Product<T>{{rows, stride, 1},
                                  {table.weights, table.stride, kLanes},
                                  {results, stride, kLanes},
                                  count,
                                  table.size,
                                  width()});
  }

  // Sums over the parent's labels. The table is now the other way round.
  void send_down(const Table<T>& table, const T* rows, T* results, Index count,
                 Index stride) const {
    send_up<SumProduct>(table, rows, results, count, stride);
  }

  // pairs[p][k] = the sum over samples of parents[p] * children[k].
  void pair(const Table<T>& table, const T* parents, const T* children, T* pairs, Index count,
            Index stride) const {
    multiply<SumProduct>(Product<T>{{parents, 1, stride},
                                    {children, stride, kLanes},
                                    {pairs, table.stride, kLanes},
                                    table.size,
                                    count,
                                    width()});
  }

 private:
  FCL_INLINE Index place(Index row, Index node) const {
    return (row * structure_.nodes + node) * structure_.label_count;
  }

  const Structure structure_;
  const bool clamp_;
  const Index width_, size_;
  const T* const emissions_;
  T* const output_;
  T *const buffer_, *const caps_;
  const Index whole_rows_end_;
  const bool unrestricted_;
};

// A vector's count of samples a row, for few labels and one tree. It transposes a block's
// emissions, and a node's marginals then take the place of its emissions.
template <class T>
class SamplesInLanes {
 public:
  using Scalar = T;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kSamples = kLanes;

  SamplesInLanes(const Call<T>& call, bool clamp, T* output)
      : structure_(call.structure),
        clamp_(clamp),
        block_rows_(call.plan.block_rows),
        emissions_(call.scores.emissions),
        output_(output),
        packed_(allocate<T>(call.workspace, structure_.nodes * block_rows_ * call.plan.row_size)),
        present_stride_(structure_.mask ? block_rows_ : 0),
        present_(
            allocate<Samples>(call.workspace, block_rows_ + structure_.nodes * present_stride_)) {}

  FCL_INLINE Index width() const { return structure_.label_count; }
  static FCL_INLINE Index offset(Index label, int lane) { return label * kLanes + lane; }
  static FCL_INLINE V labels(Index vector) { return broadcast(T(vector)); }

  template <class Combine>
  static FCL_INLINE V across_labels(V values, Combine) {
    return values;
  }

  static FCL_INLINE V select(Samples samples, V chosen, V other) {
    if (__builtin_expect(samples == kAll, true)) return chosen;
    using Word = ScalarOf<MaskOf<V>>;
    const Vector<Word> bits = broadcast(Word(1)) << lane_numbers<Word>();
    return (bits & Word(samples)) != 0 ? chosen : other;
  }

  static FCL_INLINE void add_to_totals(double* totals, V values) {
    typedef double Wide __attribute__((vector_size(kLanes * sizeof(double)), aligned(8)));
    *reinterpret_cast<Wide*>(totals) += __builtin_convertvector(values, Wide);
  }
  static FCL_INLINE V per_sample(const T* values) { return load(values); }

  FCL_INLINE void spread(const T* scores, T* row) const {
    for (Index label = 0; label < width(); ++label) {
      store(row + label * kLanes, broadcast(scores[label]));
    }
  }

  static FCL_INLINE void add_table_row(const T* table, const T* limit, Index size,
                                       const T* parent_labels, T* row) {
    const V parents = load(parent_labels);
    if (size <= 4) {
      for (Index label = 0; label < size; ++label, row += kLanes) {
        V scores{};
        for (Index parent = 0; parent < size; ++parent) {
          scores = parents == T(parent) ? broadcast(table[parent * size + label]) : scores;
        }
        store(row, load(row) + scores);
      }
      return;
    }
    for (Index first = 0; first < size; first += kLanes) {
      V scores[kLanes];
      unroll<kLanes>([&](auto lane) FCL_LAMBDA {
        const T* source = table + max<Index>(Index(parent_labels[lane]), 0) * size + first;
        scores[lane] = load_padded(source, limit - source, limit);
      });
      transpose(scores);
      for (Index label = 0; label < min<Index>(kLanes, size - first); ++label, row += kLanes) {
        store(row, load(row) + (parents < 0 ? V{} : scores[label]));
      }
    }
  }

  __attribute__((noinline)) void begin_block(const Block& block) {
    first_row_ = block.first_row;
    for (Index row = block.first_row; row < block.end_row; ++row) {
      transpose_row<true>(row, emissions_);
      const Index first = row * kLanes, count = samples_in(row);
      Samples* present = present_ + row - first_row_;
      *present = kAll >> (kLanes - count);
      if (structure_.mask) {
        for (Index node = 0; node < structure_.nodes; ++node) {
          const std::uint8_t* mask = structure_.mask + first * structure_.nodes + node;
          Samples bits = 0;
          for (int lane = 0; lane < count; ++lane) {
            bits |= Samples(mask[lane * structure_.nodes] != 0) << lane;
          }
          present[node * present_stride_] = bits;
        }
      }
      if (structure_.mask || structure_.num_labels || clamp_) restrict_labels(row);
    }
  }

  void end_block(const Block& block) {
    for (Index row = block.first_row; row < block.end_row; ++row) {
      transpose_row<false>(row, output_);
    }
  }

  FCL_INLINE Samples present(Index row, Index node) const {
    return present_[node * present_stride_ + row - first_row_];
  }

  FCL_INLINE void prefetch_node(Index row, Index node) const {
    prefetch(emissions(row, node), width() * kLanes);
  }

  FCL_INLINE T* emissions(Index row, Index node) const {
    return packed_ + (node * block_rows_ + row - first_row_) * width() * kLanes;
  }

  FCL_INLINE const T* unpadded_emissions(Index row, Index node) const {
    return emissions(row, node);
  }
  static FCL_INLINE V pad(V values, Index) { return values; }

  FCL_INLINE V marginal(Index row, Index node, Index label) const {
    return load(emissions(row, node) + label * kLanes);
  }

  FCL_INLINE void set_marginal(Index row, Index node, Index label, V values) const {
    store(emissions(row, node) + label * kLanes, values);
  }

  template <class Semiring>
  FCL_INLINE void send_up(const Table<T>& table, const T* rows, T* results, Index count,
                          Index stride) const {
    send<Semiring>({table.weights, table.stride, 1}, rows, results, count, stride);
  }

  FCL_INLINE void send_down(const Table<T>& table, const T* rows, T* results, Index count,
                            Index stride) const {
    send<SumProduct>({table.weights, 1, table.stride}, rows, results, count, stride);
  }

  FCL_INLINE void pair(const Table<T>& table, const T* parents, const T* children, T* pairs,
                       Index count, Index stride) const {
    const auto product = width() >= 4   ? multiply_over_lanes<4, 3, T>
                         : width() >= 2 ? multiply_over_lanes<2, 2, T>
                                        : multiply_over_lanes<1, 1, T>;
    product(parents, children, count, stride, width(), pairs, table.stride);
  }

 private:
  static constexpr Samples kAll = (Samples(1) << kLanes) - 1;

  FCL_INLINE Index samples_in(Index row) const {
    return min<Index>(kLanes, structure_.batch - row * kLanes);
  }

  template <class Semiring>
  FCL_INLINE void send(Matrix<const T> table, const T* rows, T* results, Index count,
                       Index stride) const {
    multiply<Semiring>(Product<T>{
        table, {rows, kLanes, stride}, {results, kLanes, stride}, width(), width(), count});
  }

  // Copies a row's samples from `array` (Packing) or to it. Spare lanes repeat the last sample.
  template <bool Packing, class Array>
  void transpose_row(Index row, Array* array) const {
    const Index size = width(), length = structure_.nodes * size, count = samples_in(row);
    const Index to_next_node = (block_rows_ - 1) * size * kLanes;
    Array* samples[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      samples[lane] = array + (row * kLanes + min<Index>(lane, count - 1)) * length;
    }
    T* const first = emissions(row, 0);
    Index at = 0, label = 0, next = 0;
    const auto next_vector = [&]() FCL_LAMBDA {
      T* vector = first + next;
      const bool last = ++label == size;
      next += kLanes + (last ? to_next_node : 0);
      label = last ? 0 : label;
      return vector;
    };
    for (; at + kLanes <= length && (Packing || count == kLanes); at += kLanes) {
      T* vectors[kLanes];
      unroll<kLanes>([&](auto lane) FCL_LAMBDA { vectors[lane] = next_vector(); });
      const auto by_sample = [&](Index lane) FCL_LAMBDA { return samples[lane] + at; };
      const auto by_label = [&](Index lane) FCL_LAMBDA { return vectors[lane]; };
      if constexpr (Packing) {
        transpose_square<T>(by_sample, by_label);
      } else {
        transpose_square<T>(by_label, by_sample);
      }
    }
    for (; at < length; ++at) {
      T* vector = next_vector();
      if constexpr (Packing) {
        for (int lane = 0; lane < kLanes; ++lane) vector[lane] = samples[lane][at];
      } else {
        for (int lane = 0; lane < count; ++lane) samples[lane][at] = vector[lane];
      }
    }
  }

  // Absent samples get scores of zero, so that whatever they held goes no further.
  void restrict_labels(Index row) const {
    for (Index node = 0; node < structure_.nodes; ++node) {
      const Samples samples = present(row, node);
      V first{}, end = broadcast(T(label_range(structure_, false, 0, node).end));
      for (int lane = 0; clamp_ && lane < kLanes; ++lane) {
        if (!(samples >> lane & 1)) continue;
        const Range range = label_range(structure_, true, row * kLanes + lane, node);
        first[lane] = T(range.first);
        end[lane] = T(range.end);
      }
      T* scores = emissions(row, node);
      for (Index label = 0; label < width(); ++label, scores += kLanes) {
        const auto allowed = (first <= T(label)) & (end > T(label));
        store(scores, select(samples, allowed ? load(scores) : broadcast(-kInfinity<T>), V{}));
      }
    }
  }

  const Structure structure_;
  const bool clamp_;
  const Index block_rows_;
  const T* const emissions_;
  T* const output_;
  T* const packed_;  // [node][row of the block][label][sample]
  const Index present_stride_;
  Samples* const present_;
  Index first_row_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
