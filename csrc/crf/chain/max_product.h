// Viterbi's algorithm for one chain.
//
// Unlike the general passes, it keeps a back-pointer for each label. Finding those overlaps with
// the wait for the next step, whereas searching again on the way down would be a second such wait.
#pragma once

#include "crf/chain/chain.h"
#include "crf/math/extended.h"

namespace fcl::FCL_TARGET::crf {

template <class T, class Size>
class ChainMaxProduct : Chain<T, Size> {
  using Base = Chain<T, Size>;
  using V = Vector<T>;
  using Label = ScalarOf<MaskOf<V>>;
  using Base::call, Base::each, Base::kSize, Base::kVectors, Base::layout, Base::size;

 public:
  explicit ChainMaxProduct(const Call<T>& call)
      : Base(call),
        columns_(allocate<T>(call.workspace, size * kSize)),
        pointers_(allocate<Label>(call.workspace, call.structure.nodes * size + kSize)) {
    this->copy_table(true, columns_);
    for (Index at = 0; at < size * kSize; ++at) table_is_bad_ |= !(columns_[at] < kInfinity<T>);
  }

  // Returns a number that is finite if the best score is.
  FCL_OUTLINE double decode(Index sample, Index* labels) {
    const Index count = this->begin_sample(sample), labels_in_row = size;
    if (count < call.structure.nodes) unlabel(labels, {0, 1}, call.structure.nodes);
    if (count == 0) return 0;
    T beliefs[kSize], buffer[kSize];
    V message[kVectors], highest{};
    read_boundary(call.scores.end, message);
    double total = count > 1 && table_is_bad_ ? kNaN<double> : 0;
    const auto find_beliefs = [&](Index depth) FCL_LAMBDA {
      const T* emissions = layout.read(this->edge_at(depth), buffer);
      V checked[kVectors];
      each([&](auto i, Index at) FCL_LAMBDA {
        const V belief = layout.pad(load(emissions + at), at) + message[i];
        store(beliefs + at, belief);
        checked[i] = nan_to_infinity(belief);
      });
      const V top = this->largest_of(checked);
      total += top[0];
      highest = max(top, highest);
      return finite(top);
    };

    Label* pointers = pointers_;
    for (Index depth = count - 1; depth > 0; --depth, pointers += labels_in_row) {
      if (this->is_interrupted(depth)) return 0;
      const V top = find_beliefs(depth);
      Vector<Label> chosen[kVectors] = {}, label{};
      each([&](auto i, Index at) FCL_LAMBDA { message[i] = load(columns_ + at) + beliefs[0]; });
      for (Index child = 1; child < labels_in_row; ++child) {
        label += 1;
        each([&](auto i, Index at) FCL_LAMBDA {
          const V score = load(columns_ + child * kSize + at) + beliefs[child];
          chosen[i] = max(chosen[i], Vector<Label>(score > message[i]) & label);
          message[i] = max(score, message[i]);
        });
      }
      each([&](auto i, Index at) FCL_LAMBDA {
        message[i] -= top;
        store(pointers + at, chosen[i]);  // The next step overwrites the padding.
      });
    }

    V start[kVectors];
    read_boundary(call.scores.start, start);
    each([&](auto i, Index) FCL_LAMBDA { message[i] += start[i]; });
    find_beliefs(0);
    report_if_huge(highest, call.route);
    Index label = 0;
    for (Index other = 1; other < labels_in_row; ++other)
      label = beliefs[other] > beliefs[label] ? other : label;
    labels[this->edge_at(0).node] = label;
    for (Index depth = 1; depth < count; ++depth) {
      pointers -= labels_in_row;
      labels[this->edge_at(depth).node] = label = pointers[label];
    }
    return total;
  }

 private:
  FCL_INLINE void read_boundary(const T* scores, V (&result)[kVectors]) const {
    T row[kSize] = {};
    if (scores) layout.spread(scores, scores + size, row);
    each([&](auto i, Index at) FCL_LAMBDA { result[i] = load(row + at); });
  }

  T* const columns_;       // A row for each label of the child.
  Label* const pointers_;  // For each step and label of the parent, the child's best label.
  bool table_is_bad_ = false;
};

}  // namespace fcl::FCL_TARGET::crf
