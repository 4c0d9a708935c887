// The transition table of the edge at hand, in the form that the products read.
#pragma once

#include "crf/transcendental.h"

namespace fcl::FCL_TARGET::crf {

// Long rows lie an odd number of cache lines apart, or a column would crowd into a few cache sets.
template <class T>
Index spaced(Index size) {
  constexpr Index line = 64 / sizeof(T);
  return size < 4 * line ? size : (ceil_div(size, line) | 1) * line;
}

// Where an edge's table starts, in the transitions or in their gradient.
FCL_INLINE Index table_offset(const Structure& structure, Index sample, Index node) {
  if (structure.tables == Tables::kShared) return 0;
  if (structure.tables == Tables::kPerSample) node += sample * structure.nodes;
  return node * structure.label_count * structure.label_count;
}

FCL_INLINE Index transitions_size(const Structure& structure) {
  return table_offset(structure, structure.batch - 1, structure.nodes - 1) +
         structure.label_count * structure.label_count;
}

// Gives tables whose rows can be read in whole vectors, by copying any that ends too near the
// array's end.
template <class T>
class TableReader {
 public:
  explicit TableReader(const Call<T>& call)
      : transitions_(call.scores.transitions),
        size_(call.structure.label_count * call.structure.label_count),
        overrun_(-call.structure.label_count & (kLanesOf<T> - 1)),
        last_in_place_(transitions_size(call.structure) - size_ - overrun_),
        copy_(overrun_ ? allocate<T>(call.workspace, size_ + overrun_) : nullptr) {}

  FCL_INLINE const T* read(Index offset) {
    if (offset <= last_in_place_) return transitions_ + offset;
    if (offset != copied_) copy(offset);
    return copy_;
  }

 private:
  FCL_OUTLINE void copy(Index offset) {
    __builtin_memcpy(copy_, transitions_ + offset, size_ * sizeof(T));
    clear(copy_ + size_, overrun_);
    copied_ = offset;
  }

  const T* const transitions_;
  const Index size_, overrun_, last_in_place_;
  T* const copy_;
  Index copied_ = -1;
};

// For sums, score[p][k] = shifts[p] + log(weight[p][k]), and each row's largest weight is 1, even
// if its shift is -inf. For maxima, the weights are the scores. A row with NaN or +inf has a shift
// of +inf.
template <class T>
class Table {
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>;

 public:
  Table(const Call<T>& call, bool by_child)
      : size(call.structure.label_count),
        padded(round_up(size, kLanes)),
        stride(spaced<T>(padded)),
        weights(allocate<T>(call.workspace, padded * stride)),
        shifts(allocate<T>(call.workspace, padded)),
        by_child_(by_child),
        caps_(allocate_caps<T>(call.workspace, size)),
        reader_(call) {}

  template <class Semiring>
  FCL_INLINE void prepare(Index new_offset) {
    offset = new_offset;
    const T* scores = reader_.read(offset);
    by_child_ ? prepare_by_child<Semiring>(scores) : prepare_by_parent<Semiring>(scores);
  }

  const Index size, padded, stride;
  Index offset = -1;  // In the transitions.
  T* const weights;   // [parent's label][child's label], or with `by_child` its transpose.
  T* const shifts;

 private:
  // The minimum is for NaN, which comes of an infinite score that is also the top.
  static FCL_INLINE V below(V scores, V top) { return min(scores - top, V{}); }

  template <class Semiring>
  static FCL_INLINE V shift_for(V top) {
    return Semiring::kSums ? top : top == kInfinity<T> ? top : V{};
  }

  template <class Semiring>
  FCL_OUTLINE void prepare_by_parent(const T* scores) const {
    for (Index first = 0; first < size; first += kLanes) {
      const Index end = min(first + kLanes, size);
      for (Index parent = first; parent < end; ++parent, scores += size) {
        const auto read = [&](Index at)
                              FCL_LAMBDA { return min(load(scores + at), load(caps_ + at)); };
        V top = read(0);
        for (Index at = kLanes; at < size; at += kLanes) top = max(top, read(at));
        top = across_lanes(top, kLargest);
        shifts[parent] = shift_for<Semiring>(top)[0];
        for (Index at = 0; at < size; at += kLanes) {
          store(weights + parent * stride + at, Semiring::kSums ? below(read(at), top) : read(at));
        }
      }
      if constexpr (Semiring::kSums) {
        exponentiate(weights + first * stride, end - first, padded, stride);
      }
    }
  }

  // A vector holds several of the parent's labels, so their tops need no work across lanes.
  template <class Semiring>
  FCL_OUTLINE void prepare_by_child(const T* scores) const {
    // The hardware does not see that the rows of a square, and so of the next, lie end to end.
    constexpr int kSquareLines = kLanes * sizeof(V) / 64;
    Lookahead ahead{address_of(scores, kLanes * size + 256), kLanes * sizeof(V)};
    for (Index parent = 0; parent < size; parent += kLanes) {
      const T* rows[kLanes];
      unroll<kLanes>([&](auto lane)
                         FCL_LAMBDA { rows[lane] = scores + min(parent + lane, size - 1) * size; });
      T* column = weights + parent;
      const V cap = load(caps_ + parent);
      V top = broadcast(-kInfinity<T>);
      for (Index child = 0; child < size; child += kLanes) {
        ahead.fetch<Cache::kL1, kSquareLines>();
        V square[kLanes];
        unroll<kLanes>([&](auto lane) FCL_LAMBDA { square[lane] = load(rows[lane] + child); });
        transpose(square);
        unroll<kLanes>([&](auto lane) FCL_LAMBDA {
          if (child + lane >= size) return;
          const V values = min(square[lane], cap);
          top = max(top, values);
          store(column + (child + lane) * stride, values);
        });
      }
      store(shifts + parent, min(shift_for<Semiring>(top), cap));
      if constexpr (Semiring::kSums) {
        apply_in_groups(
            size, [&](Index child) FCL_LAMBDA { return below(load(column + child * stride), top); },
            kExponentials,
            [&](Index child, V values) FCL_LAMBDA { store(column + child * stride, values); });
      }
    }
  }

  const bool by_child_;
  const T* const caps_;
  TableReader<T> reader_;
};

}  // namespace fcl::FCL_TARGET::crf
