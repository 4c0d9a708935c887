// Which pixels each tile reads and writes.
#pragma once

#include "rnn/buffers.h"

namespace fcl::FCL_TARGET {

constexpr Index kOutside = -1;

// The pixel that stands at `position` along an axis once it is padded.
inline Index padded_source(Index position, Index size, PaddingMode mode) {
  if (position >= 0 && position < size) return position;
  switch (mode) {
    case PaddingMode::kReflect:
      return position < 0 ? -position : 2 * (size - 1) - position;
    case PaddingMode::kReplicate:
      return position < 0 ? 0 : size - 1;
    case PaddingMode::kCircular:
      return position < 0 ? position + size : position - size;
    default:
      return kOutside;
  }
}

struct Tile {
  Index slot;  // Its sample's place among those that have a frame at this step.
  Index origin[kAxes];
  Index count;  // Of the tiles that it stands for, side by side.
};

// A step's tiles are numbered in row-major order, sample after sample.
class Tiling {
 public:
  Tiling(const Layer& layer, const Plan& plan, Workspace& workspace)
      : map_(layer.map), axis_(plan.axis), is_pointwise_(plan.points == 1) {
    for (int axis = 0; axis < kAxes; ++axis) {
      const Index margins = layer.kernel[axis] - 1;
      const Index length = axis_[axis].tiles * axis_[axis].outputs + margins;
      sources_[axis] = allocate<Index>(workspace, length);
      for (Index index = 0; index < length; ++index) {
        sources_[axis][index] =
            index >= map_[axis] + margins
                ? kOutside
                : padded_source(index - margins / 2, map_[axis], layer.padding_mode);
      }
    }
  }

  // Calls body(number, tile) for each tile of a range. With a single point, tiles are untransformed
  // pixels, and it visits a line of them at once.
  template <class Body>
  FCL_INLINE void for_each_tile(Range tiles, const Body& body) const {
    Tile tile{tiles.begin, {}, 1};
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      tile.origin[axis] = tile.slot % axis_[axis].tiles * axis_[axis].outputs;
      tile.slot /= axis_[axis].tiles;
    }
    for (Index number = tiles.begin; number < tiles.end; number += tile.count) {
      if (is_pointwise_) tile.count = min(tiles.end - number, map_[2] - tile.origin[2]);
      body(number, tile);
      tile.origin[2] += tile.count - 1;
      int axis = kAxes - 1;
      for (; axis >= 0 && (tile.origin[axis] += axis_[axis].outputs) >= map_[axis]; --axis) {
        tile.origin[axis] = 0;
      }
      tile.slot += axis < 0;
    }
  }

  // Calls body(first_point, line, columns) for each line of the tile's patch. `line` counts the
  // map's lines, and `columns` has an entry for each point of the line. Either may be kOutside.
  template <class Body>
  FCL_INLINE void for_each_patch_line(const Tile& tile, const Body& body) const {
    const Index* depths = sources_[0] + tile.origin[0];
    const Index* heights = sources_[1] + tile.origin[1];
    Index point = 0;
    for (Index depth = 0; depth < axis_[0].points; ++depth) {
      for (Index height = 0; height < axis_[1].points; ++height, point += axis_[2].points) {
        const bool inside = depths[depth] != kOutside && heights[height] != kOutside;
        body(point, inside ? depths[depth] * map_[1] + heights[height] : kOutside,
             sources_[2] + tile.origin[2]);
      }
    }
  }

  // Calls body(output, pixel) for each of the tile's outputs that lies on the map.
  template <class Body>
  FCL_INLINE void for_each_output(const Tile& tile, const Body& body) const {
    const Index depths = extent(tile, 0), heights = extent(tile, 1),
                widths = extent(tile, 2) * tile.count;
    for (Index depth = 0; depth < depths; ++depth) {
      for (Index height = 0; height < heights; ++height) {
        const Index output = (depth * axis_[1].outputs + height) * axis_[2].outputs;
        const Index line = (tile.origin[0] + depth) * map_[1] + tile.origin[1] + height;
        const Index pixel = line * map_[2] + tile.origin[2];
#pragma GCC unroll 1
        for (Index width = 0; width < widths; ++width) body(output + width, pixel + width);
      }
    }
  }

  Index outputs() const { return axis_[0].outputs * axis_[1].outputs * axis_[2].outputs; }

  bool overhangs(const Tile& tile) const {
    return extent(tile, 0) * extent(tile, 1) * extent(tile, 2) != outputs();
  }

 private:
  Index extent(const Tile& tile, int axis) const {
    return min(axis_[axis].outputs, map_[axis] - tile.origin[axis]);
  }

  const Index* map_;
  const AxisPlan* axis_;
  bool is_pointwise_;
  Index* sources_[kAxes];
};

}  // namespace fcl::FCL_TARGET
