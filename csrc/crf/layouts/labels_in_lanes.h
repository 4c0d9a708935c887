// One sample a row, for any problem. It reads and writes the caller's arrays in place.
#pragma once

#include "crf/layouts/block.h"

namespace fcl::FCL_TARGET::crf {

template <class T>
class LabelsInLanes {
 public:
  using Scalar = T;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kSamples = 1;

  LabelsInLanes(const Call<T>& call, bool)
      : structure_(call.structure),
        mask_(structure_.own_trees ? nullptr : structure_.mask),
        row_size_(call.plan.row_size),
        array_size_(emissions_size(structure_)),
        caps_(allocate_caps<T>(call.workspace, structure_.label_count)) {}

  // The labels of the vector at this offset in a row.
  static FCL_INLINE V labels(Index at) { return lane_numbers<T>() + T(at); }

  template <class Combine>
  static FCL_INLINE V across_labels(V values, Combine combine) {
    return across_lanes(values, combine);
  }

  // The passes skip a row without samples, so there is nothing to choose.
  static FCL_INLINE V select(Samples, V chosen, V) { return chosen; }
  static FCL_INLINE bool is_whole(Samples) { return true; }

  static FCL_INLINE void add_to_totals(double* totals, V values) { *totals += values[0]; }
  static FCL_INLINE V per_sample(const T* values) { return broadcast(*values); }

  // Makes a row of a score per label, from an array that ends at `limit`.
  FCL_INLINE void spread(const T* scores, const T* limit, T* row) const {
    for (Index at = 0; at < row_size_; at += kLanes) {
      store(row + at, load_padded(scores + at, structure_.label_count - at, limit));
    }
  }

  // Adds the table's row for each sample's parent label to `row`. A label of -1 adds nothing.
  template <class Size>
  FCL_INLINE void add_table_row(const T* table, const T* parent_labels, T* row, Size size) const {
    const Index parent = Index(*parent_labels);
    if (parent < 0) return;
    table += parent * structure_.label_count;
    for (Index at = 0; at < size; at += kLanes) {
      store(row + at, load(row + at) + pad(load(table + at), at));
    }
  }

  void begin_block(const Block&) {}

  // Trees of their own have no steps for absent nodes.
  FCL_INLINE Samples present(Index row, Index node) const {
    return !mask_ || mask_[row * structure_.nodes + node];
  }

  // Names an array like the emissions for `read`.
  void read_from(const Block&, const T* array) {
    array_ = array;
    last_in_place_ = structure_.num_labels ? -1 : array_size_ - row_size_;
  }

  // The row may be in `buffer`. Its vectors must go through `pad`, as it may run on into the next.
  FCL_INLINE const T* read(const Edge& edge, T* buffer) const {
    const Index at = place(edge);
    return at <= last_in_place_ ? array_ + at : copy(edge, buffer);
  }

  // Also turns NaN into +inf.
  FCL_INLINE V pad(V values, Index at) const { return min(values, load(caps_ + at)); }

  // In the array that is being read or written. The row may begin anywhere in a cache line.
  FCL_INLINE void prefetch_row(const Edge& edge) const {
    if (array_) prefetch(array_ + place(edge), structure_.label_count + 64 / sizeof(T) - 1);
  }

  // These three fill an array like the emissions, unless that is null. This layout writes each row
  // at once, and the other writes them all at the end, from a plane.
  void begin_writing(const Block& block, T* array) {
    array_ = array;
    const Index size = structure_.nodes * structure_.label_count;
    if (array && structure_.own_trees && structure_.mask) {
      clear(array + block.rows.begin * size, block.rows.size() * size);
    }
  }

  template <class Size, class Value>
  FCL_INLINE void write(T* array, const Edge& edge, Size size, const Value& value) const {
    if (!array) return;
    array += place(edge);
    const Index last = structure_.label_count - kLanes;  // That vector overlaps the one before.
    if (size == kLanes) return store_first(array, value(0), structure_.label_count);
    for (Index at = 0; at + kLanes < size; at += kLanes) store(array + at, value(at));
    store(array + last, value(last));
  }

  void end_writing(const Block&, T*, const T*) const {}

  // The parent's row as it was written, if it is not in a plane. Its padding is arbitrary.
  FCL_INLINE const T* written_above(const Edge& edge, T* buffer) const {
    const Index size = structure_.label_count,
                at = (edge.row * structure_.nodes + edge.step->parent) * size;
    if (at <= array_size_ - row_size_) return array_ + at;
    spread(array_ + at, array_ + array_size_, buffer);
    return buffer;
  }

  // Sums or maximises over the child's labels, for `count` rows that lie `stride` apart.
  template <class Semiring>
  FCL_INLINE void send_up(const PaddedTable<T>& table, const T* rows, T* results, Index count,
                          Index stride) const {
    const Product<T> product{{rows, stride, 1},
                             {table.data, table.stride, kLanes},
                             {results, stride, kLanes},
                             count,
                             table.size,
                             row_size_ / kLanes};
    if (count > 1 || product.width > 2) return multiply<Semiring>(product);
    // For a small table of a row's own, choosing tiles would take longer than multiplying.
    multiply_columns<Semiring, 1, 2>(product, 0, 1, 0);
  }

  // Sums over the parent's labels. The table is now the other way round.
  FCL_INLINE void send_down(const PaddedTable<T>& table, const T* rows, T* results, Index count,
                            Index stride) const {
    send_up<SumProduct>(table, rows, results, count, stride);
  }

  // pairs[p][k] = the sum over samples of parents[p] * children[k].
  FCL_INLINE void pair(const PaddedTable<T>& table, const T* parents, const T* children, T* pairs,
                       Index count, Index stride) const {
    multiply<SumProduct>(Product<T>{{parents, 1, stride},
                                    {children, stride, kLanes},
                                    {pairs, table.stride, kLanes},
                                    table.size,
                                    count,
                                    row_size_ / kLanes});
  }

 private:
  // With -inf for the labels that the node cannot take.
  FCL_OUTLINE const T* copy(const Edge& edge, T* row) const {
    const Index count = count_of_labels(structure_, edge.node);
    for (Index at = 0, first = place(edge); at < row_size_; at += kLanes) {
      store(row + at,
            load_padded(array_ + first + at, max<Index>(count - at, 0), array_ + array_size_));
    }
    return row;
  }

  FCL_INLINE Index place(const Edge& edge) const {
    return (edge.row * structure_.nodes + edge.node) * structure_.label_count;
  }

  const Structure structure_;
  const std::uint8_t* const mask_;
  const Index row_size_, array_size_;
  const T* const caps_;
  const T* array_ = nullptr;
  Index last_in_place_ = -1;
};

}  // namespace fcl::FCL_TARGET::crf
