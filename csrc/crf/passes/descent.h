// What the passes from the roots to the leaves have in common: each fills an array like the
// emissions, and adds to the transitions' gradient on its way.
#pragma once

#include "crf/passes/extended_edge.h"
#include "crf/passes/pass.h"
#include "crf/tables/pair_sums.h"

namespace fcl::FCL_TARGET::crf {

// Must come before any pass adds to the gradient of the block's samples.
template <class T>
void begin_table_gradient(const Structure& structure, const Block& block,
                          TableGradient<T> gradient) {
  if (gradient.clearing != Clearing::kAtEachBlock) return;
  const Index size = structure.nodes * table_size(structure);
  clear(gradient.in_place + block.samples.begin * size, block.samples.size() * size);
}

template <class Layout>
class Descent : public Pass<Layout, Direction::kDown> {
 protected:
  FCL_USING_PASS(Pass<Layout, Direction::kDown>);
  using SumTable = Table<Layout, SumProduct>;
  using Sums = PairSums<Layout>;

  // Each table has sums for its weights, and then any for its surprisals.
  Descent(const Call<T>& call, TableGradient<T> gradient, Index rows_per_edge, bool has_surprisals)
      : Base(call, has_surprisals),
        extended(call),
        plain_edges(allocate<const Edge*>(call.workspace, capacity)),
        gradient_(gradient),
        sums_per_table_(1 + has_surprisals),
        above_(this->allocate_rows(call, 1)) {
    const PaddedTable<T> shape = this->tables.in_slot(0).weights;
    T* scratch = allocate<T>(call.workspace, shape.size * shape.stride);
    sums_ =
        make_array<Sums>(call.workspace, this->tables.count * sums_per_table_, [&](Index index) {
          SumTable& table = this->tables.in_slot(index / sums_per_table_);
          return Sums(call, gradient, table,
                      index % sums_per_table_ ? table.surprisals : table.weights,
                      rows_per_edge * capacity, scratch);
        });
  }

  // The rows also go to the plane. With one sample a row, either that or the array may be null.
  template <class Self>
  FCL_INLINE void descend(const Block& block, Self& pass, T* new_plane, T* array) {
    plane = new_plane;
    array_ = array;
    layout.begin_block(block);
    layout.begin_writing(block, array);
    this->walk(block, pass);
    for (Index index = 0; index < this->tables.count * sums_per_table_; ++index)
      sums_[index].flush(layout);
    layout.end_writing(block, array, plane);
  }

  FCL_INLINE void begin_step(const Step& step) const {
    if (gradient_.clearing != Clearing::kAtEachStep) return;
    clear(gradient_.in_place + step.node * table_size(structure), table_size(structure));
  }

  // Calls body(table, its sums, run) on each run of a batch's edges that add to the same gradient.
  template <class Body>
  FCL_INLINE void for_each_run(Index count, const Body& body) {
    for (Range run{}; run.end < count;) {
      const Edge& edge = edges[run.end];
      run = gradient_.by_edge ? Range{run.end, run.end + 1} : this->run_from(run.end, count);
      Sums* sums = sums_ + this->tables.slot_of(edge.table) * sums_per_table_;
      for (Index kind = 0; kind < sums_per_table_; ++kind) {
        sums[kind].aim_at(layout,
                          gradient_.by_edge ? edge.row * structure.nodes + edge.node : edge.table);
      }
      body(this->tables.get(layout, edge.table), sums, run);
    }
  }

  FCL_OUTLINE void multiply(const PaddedTable<T>& table, const T* ratios, T* results, Index count,
                            Index spacing) const {
    layout.send_down(table, ratios, results, count, spacing);
  }

  // Makes an edge's row from value(offset), which gives a vector at any offset.
  template <class Size, class Value>
  FCL_INLINE void set(const Edge& edge, Size size, const Value& value) const {
    layout.write(array_, edge, size, value);
    if (kSamples == 1 && !plane) return;
    T* row = plane + edge.place;
    const Samples present = edge.present;
    for (Index at = 0; at < size; at += kLanes)
      store(row + at, Layout::select(present, value(at), V{}));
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

  ExtendedEdge<Layout> extended;
  const Edge** const plain_edges;  // Those of a batch that go through a product.
  T* plane = nullptr;

 private:
  const TableGradient<T> gradient_;
  const Index sums_per_table_;
  Sums* sums_;
  T* const above_;  // A row.
  T* array_ = nullptr;
};

}  // namespace fcl::FCL_TARGET::crf
