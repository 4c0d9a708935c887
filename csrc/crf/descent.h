// What the passes from the roots to the leaves have in common: each fills an array like the
// emissions, and adds to the transitions' gradient on its way.
#pragma once

#include "crf/gradients.h"
#include "crf/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class Descent : public Pass<Layout, Direction::kDown> {
 protected:
  FCL_USING_PASS(Pass<Layout, Direction::kDown>);

  Descent(const Call<T>& call, TableGradient<T> gradient, Index rows_per_edge)
      : Base(call),
        pairs(call, gradient, rows_per_edge * capacity),
        rows_per_edge_(rows_per_edge),
        above_(this->allocate_rows(call, 1)) {}

  // The rows also go to the plane, which may be null with one sample a row.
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

  // Makes an edge's row from value(offset), which gives a vector at any offset.
  template <class Size, class Value>
  FCL_INLINE void set(const Edge& edge, Size size, const Value& value) const {
    layout.write(array_, edge, size, value);
    if (kSamples == 1 && !plane) return;
    for (Index at = 0; at < size; at += kLanes) {
      store(plane + edge.place + at, Layout::select(edge.present, value(at), V{}));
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

}  // namespace fcl::FCL_TARGET::crf
