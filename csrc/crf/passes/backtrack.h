// Reads the best labels off the beliefs that the max-product pass has left.
//
// Only one row of each edge's table is needed, so searching it again is cheaper than keeping a
// pointer for every label on the way up.
#pragma once

#include "crf/passes/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class alignas(64) Backtrack {
  using T = typename Layout::Scalar;
  using V = Vector<T>;

 public:
  static constexpr Direction kDirection = Direction::kDown;

  Backtrack(const Call<T>& call, Index* labels)
      : structure_(call.structure),
        plan_(call.plan),
        layout_(call, false),
        tables_(call),
        transitions_(call.scores.transitions),
        interrupts_(call.interrupts),
        labels_(labels) {}

  void run(const Block& block, T* beliefs) {
    if (interrupts_.pending()) return;  // The beliefs are then unfinished.
    with_row_size<T>(plan_.row_size, [&](auto size) FCL_LAMBDA { choose(block, beliefs, size); });
    if constexpr (Layout::kSamples > 1) transpose_labels(block, beliefs);
  }

 private:
  // For its children to find, a node's labels replace the first vector of its beliefs. An absent
  // node gets -1, which makes its children roots.
  template <class Size>
  FCL_OUTLINE void choose(const Block block, T* beliefs, Size size) {
    Cursor<kDirection> cursor(block, size), ahead = cursor;
    const bool looks_ahead = Layout::kSamples == 1 && structure_.tables != Tables::kShared;
    if (looks_ahead) ahead.skip(4);  // Four searches take about as long as a cache miss.
    for (; !cursor.is_done(); cursor.advance()) {
      const Edge edge = cursor.edge();
      if (looks_ahead && !ahead.is_done()) {
        prefetch_table_row(ahead.edge(), beliefs, edge.place);
        ahead.advance();
      }
      T* own = beliefs + edge.place;
      if (edge.step->parent >= 0) {
        layout_.add_table_row(tables_.read(table_of(edge)), beliefs + edge.above, own, size);
      }
      V best = broadcast(-kInfinity<T>), chosen = broadcast(T(-1)), labels = Layout::labels(0);
      for (Index at = 0; at < size; at += kLanesOf<T>) {
        const V score = load(own + at);
        chosen = score > best ? labels : chosen;
        labels += T(kLanesOf<T> / Layout::kSamples);
        best = max(score, best);
      }
      if constexpr (Layout::kSamples == 1) {
        chosen = best == across_lanes(best, kLargest) ? chosen : broadcast(kInfinity<T>);
        chosen = across_lanes(chosen, kSmallest);
        labels_[edge.row * structure_.nodes + edge.node] = Index(chosen[0]);
      }
      store(own, chosen);
    }
  }

  FCL_INLINE Index table_of(const Edge& edge) const {
    return table_index(structure_, edge.row, edge.node);
  }

  // The parent has its label if it lies past `reached`.
  FCL_INLINE void prefetch_table_row(const Edge& edge, const T* beliefs, Index reached) const {
    const Index size = structure_.label_count;
    prefetch(beliefs + edge.place, size);
    if (edge.above <= reached) return;
    prefetch(transitions_ + (table_of(edge) * size + max<Index>(beliefs[edge.above], 0)) * size,
             size);
  }

  void transpose_labels(const Block& block, const float* beliefs) const {
    typedef Index Indices __attribute__((vector_size(kLanes * sizeof(Index))));
    const Index nodes = structure_.nodes;
    for (Index first = 0; first < nodes; first += kLanes) {
      const Index count = min<Index>(kLanes, nodes - first);
      for (Index index = 0; index < block.step_rows; ++index) {
        Floats chosen[kLanes];
        unroll<kLanes>([&](auto lane) FCL_LAMBDA {
          const Index position = plan_.positions[first + min<Index>(lane, count - 1)];
          chosen[lane] = load(beliefs + (position * block.step_rows + index) * plan_.row_size);
        });
        transpose(chosen);
        const Index sample = block.samples.begin + index * kLanes;
        for (Index lane = 0; lane < min<Index>(kLanes, block.samples.end - sample); ++lane) {
          const Indices wide = __builtin_convertvector(
              __builtin_convertvector(chosen[lane], MaskOf<Floats>), Indices);
          Index* destination = labels_ + (sample + lane) * nodes + first;
          if (count == kLanes) {
            __builtin_memcpy(destination, &wide, sizeof(wide));
          } else {
            for (Index at = 0; at < count; ++at) destination[at] = Index(chosen[lane][at]);
          }
        }
      }
    }
  }

  const Structure structure_;
  const Plan plan_;
  const Layout layout_;
  TableReader<T> tables_;
  const T* const transitions_;
  Interrupts& interrupts_;
  Index* const labels_;
};

}  // namespace fcl::FCL_TARGET::crf
