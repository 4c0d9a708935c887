// The pass from the roots to the leaves: the marginals of nodes and of pairs, which are also the
// gradients of the log-partition.
//
// With ratios[p] = the parent's marginal[p] / sums[p], the pair (p, k) has the marginal
// ratios[p] * table weight[p][k] * weights[k].
#pragma once

#include "tree_crf/gradients.h"
#include "tree_crf/pass.h"

namespace fcl::FCL_TARGET::crf {

// A pass that fills an array like the emissions from the roots down, and adds to the transitions'
// gradient on its way. Its rows also go to a plane, unless that is null, as one sample a row
// allows.
template <class Layout>
class Descent : public Pass<Layout, Direction::kDown> {
 protected:
  FCL_USING_PASS(Pass<Layout, Direction::kDown>);

  Descent(const Call<T>& call, TableGradient<T> gradient, Index rows_per_edge)
      : Base(call),
        pairs(call, gradient, rows_per_edge * capacity),
        rows_per_edge_(rows_per_edge),
        above_(this->allocate_rows(call, 1)) {}

  template <class Self>
  FCL_INLINE void descend(const Block& block, Self& pass, T* new_plane, T* array, bool is_first) {
    plane = new_plane;
    array_ = array;
    is_first_ = is_first;
    layout.begin_block(block);
    layout.begin_writing(block, array);
    this->walk(block, pass);
    pairs.add(layout, table);
    layout.end_writing(block, array, plane);
  }

  FCL_INLINE void begin_step(const Step& step) const {
    if (is_first_) pairs.begin_step(step);
  }

  // Multiplies each edge's first row of ratios by its table, and hands its rows on to the pairs.
  FCL_OUTLINE void multiply_by_tables(Index count, const T* ratios) {
    this->template for_each_table<SumProduct>(
        count, [&]() FCL_LAMBDA { pairs.add(layout, table); },
        [&](Range run) FCL_LAMBDA {
          const Index spacing = rows_per_edge_ * stride;
          layout.send_down(table, ratios + run.begin * spacing, products_of(run.begin), run.size(),
                           spacing);
          pairs.hold(rows_per_edge_ * run.size());
        });
  }

  FCL_INLINE T* products_of(Index index) const {
    return products + index * rows_per_edge_ * stride;
  }

  // Makes an edge's row from value(offset).
  template <class Size, class Value>
  FCL_INLINE void set(const Edge& edge, Size size, const Value& value) const {
    for (Index at = 0; at < size; at += kLanes) {
      const V values = Layout::select(edge.present, value(at), V{});
      if (kSamples > 1 || plane) store(plane + edge.place + at, values);
      layout.write(array_, edge, at, values, size);
    }
  }

  // What `set` made for the parent. Valid until the next call.
  FCL_INLINE const T* row_above(const Edge& edge) const {
    if constexpr (kSamples == 1) {
      if (!plane) return layout.written_above(edge, above_);
    }
    return plane + edge.above;
  }

  void set_absent(const Edge& edge) const {
    set(edge, row_size, [](Index) FCL_LAMBDA { return V{}; });
  }

  PairSums<T> pairs;
  T* plane = nullptr;

 private:
  const Index rows_per_edge_;
  T* const above_;  // A row.
  T* array_ = nullptr;
  bool is_first_ = false;  // To add to the gradient?
};

template <class Layout>
class Downward : public Descent<Layout> {
  FCL_USING_PASS(Descent<Layout>);
  friend Pass<Layout, Direction::kDown>;
  using Base::pairs, Base::plane;

 public:
  Downward(const Call<T>& call, TableGradient<T> gradient) : Base(call, gradient, 1) {}

  // Fills an array, and any plane, with the marginals, each sample's times its entry of `scales`.
  FCL_OUTLINE void run(const Block& block, const Messages<const T>& messages, const T* scales,
                       T* marginals_plane, T* marginals) {
    messages_ = messages;
    scales_ = scales;
    this->descend(block, *this, marginals_plane, marginals, !messages.clamp);
  }

 private:
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    if (!edge.present) return this->set_absent(edge);
    if (!edge.linked) set_marginals(edge, messages_.weights + edge.place, row_size);
  }

  // Normalising each node afresh stops rounding from building up along a deep tree.
  template <class Size>
  FCL_INLINE void set_marginals(const Edge& edge, const T* shares, Size size) const {
    const V sum = this->sum_of(shares, size);
    const V factor = Layout::per_sample(scales_ + edge.row * kSamples) / (sum == 0 ? T(1) : sum);
    this->set(edge, size, [&](Index at) FCL_LAMBDA { return load(shares + at) * factor; });
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    const auto [ratios, weights] = pairs.next_rows(layout, table, count);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      const T* above = this->row_above(edge);
      for (Index at = 0; at < size; at += kLanes) {
        const V sum = load(messages_.sums + edge.place + at);
        const V ratio = sum >= kLeastSum<T> ? load(above + at) / sum : V{};
        store(ratios + index * stride + at, Layout::select(edge.linked, ratio, V{}));
      }
      copy_row(weights + index * stride, this->weights_of(edge, messages_, size), size);
    }
    this->multiply_by_tables(count, ratios);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      T* shares = products + index * stride;
      for (Index at = 0; at < size; at += kLanes) {
        const V own = load(weights + index * stride + at);
        store(shares + at, Layout::select(edge.linked, own * load(shares + at), own));
      }
      if (this->is_lost(messages_.sums + edge.place, kLeastSum<T>, size)) {
        redo_in_log_space(edge, shares);
      }
      set_marginals(edge, shares, size);
    }
  }

  // Adds the pairs of the parent's labels whose sums underflowed, and whose ratios are zero.
  FCL_OUTLINE void redo_in_log_space(const Edge& edge, T* shares) const {
    const T *sums = messages_.sums + edge.place, *above = this->row_above(edge);
    this->exact(edge, messages_.weights, messages_.clamp)
        .for_each_pair([&](Index at) { return sums[at] < kLeastSum<T> && above[at] != 0; },
                       [&](Index parent_at, Index at, Index entry, double conditional) {
                         shares[at] += T(above[parent_at] * conditional);
                         pairs.add_one(this->table_of(edge) + entry,
                                       above[parent_at] * conditional);
                       });
  }

  Messages<const T> messages_{};
  const T* scales_ = nullptr;
};

}  // namespace fcl::FCL_TARGET::crf
