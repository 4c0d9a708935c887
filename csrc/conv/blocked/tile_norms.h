// What both guards read: the norms of the pixels of a few tiles, with one tile in each lane.
//
// Norms are not negative, so as integers they keep their order, with NaN above infinity.
#pragma once

#include "conv/blocked/engine.h"

namespace fcl::FCL_TARGET::conv::blocked {

using Bits = MaskOf<Floats>;

FCL_INLINE Floats larger_norm(Floats a, Floats b) { return Floats(max(Bits(a), Bits(b))); }
FCL_INLINE Floats without_nan(Floats norms) { return norms == norms ? norms : Floats{}; }

class TileNorms {
 public:
  TileNorms(const Engine& engine, Workspace& workspace)
      : engine_(engine), values_(allocate<Floats>(workspace, engine.plan.points)) {}

  Floats& operator[](Index index) const { return values_[index]; }

  // One for each point. Padding is zero.
  void read_patches(const Tile* tiles, Index count, const Maps& maps) const {
    fill(0);
    for (Index lane = 0; lane < count; ++lane) {
      const float* const norms = maps.norms(tiles[lane].slot);
      engine_.tiling.for_each_point(tiles[lane],
                                    [&, values = values_](Index point, Index pixel) FCL_LAMBDA {
                                      if (pixel >= 0) values[point][lane] = norms[pixel];
                                    });
    }
  }

  // One for each output. Off the map it is zero, and without `maps` it is 1 on the map.
  void read_outputs(const Tile* tiles, Index count, const Maps* maps) const {
    fill(0);
    for (Index lane = 0; lane < count; ++lane) {
      const float* const norms = maps ? maps->norms(tiles[lane].slot) : nullptr;
      engine_.tiling.for_each_output(
          tiles[lane], [&, values = values_](Index output, Index pixel, const Index*)
                           FCL_LAMBDA { values[output][lane] = norms ? norms[pixel] : 1; });
    }
  }

  void fill(float value) const {
    for (Index point = 0; point < engine_.plan.points; ++point) values_[point] = broadcast(value);
  }

  // The largest of the first `count` that is not NaN.
  Floats peak(Index count) const {
    Floats largest{};
    for (Index index = 0; index < count; ++index) largest = max(values_[index], largest);
    return largest;
  }

  // Calls body(entry) on the entries of a patch that an output reads.
  template <class Body>
  FCL_INLINE void for_each_in_window(Index output, const Body& body) const {
    Floats* const first = values_ + engine_.tiling.output_point(output);
    for (Index tap = 0; tap < engine_.geometry.taps; ++tap)
      body(first[engine_.tiling.tap_point(tap)]);
  }

 private:
  const Engine& engine_;
  Floats* const values_;
};

// Calls body(tiles, worker) on ranges of at most kLanes tiles.
template <class Body>
void for_each_tile_vector(const Engine& engine, Index count, const Body& body) {
  constexpr Index kItemTiles = 64;  // About 10,000 cycles, which is worth another thread.
  parallel_for(ceil_div(count, kItemTiles), engine.plan.threads, [&](Index item, Index worker) {
    const Index end = min((item + 1) * kItemTiles, count);
    for (Index first = item * kItemTiles; first < end; first += kLanes) {
      body(Range{first, min(first + kLanes, end)}, worker);
    }
  });
}

// Gives marks to the tiles whose lanes are set in `chosen`. Those of each have `count` entries.
template <class MarkOf>
void write_marks(Tile* tiles, Index tile_count, Bits chosen, const TileNorms& norms, Index count,
                 Mark* marks, const MarkOf& mark_of) {
  for (Index lane = 0; lane < tile_count; ++lane, marks += count) {
    if (!chosen[lane]) continue;
    for (Index index = 0; index < count; ++index) marks[index] = mark_of(norms[index][lane]);
    tiles[lane].marks = marks;
  }
}

// Room for `count` TileNorms for each worker.
inline TileNorms* make_tile_norms(const Engine& engine, Index count, Workspace& workspace) {
  TileNorms* const norms = allocate<TileNorms>(workspace, engine.plan.threads * count);
  for (Index index = 0; index < engine.plan.threads * count; ++index) {
    new (norms + index) TileNorms(engine, workspace);
  }
  return norms;
}

}  // namespace fcl::FCL_TARGET::conv::blocked
