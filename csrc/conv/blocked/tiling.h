// Which pixels each tile reads and writes. What it reads is its *patch*, with one pixel per point.
#pragma once

#include "conv/padding.h"
#include "conv/passes.h"

namespace fcl::FCL_TARGET::conv::blocked {

// What the guard knows of a value without any arithmetic. Winograd's would blur it.
enum class Mark : std::uint8_t { kNone, kZero, kNan };

struct Tile {
  Index slot;
  std::int32_t index[kAxes];
  std::uint8_t left_out;  // A bit for each source that counts as zeros here.
  const Mark* marks;      // Null, or one for each output (forward) or each point (backward).

  bool leaves_out(int source) const { return left_out >> source & 1; }
};

inline bool needs_source(const Tile* tiles, Index count, const Sources& sources, int source) {
  for (Index index = 0; sources.maps[source] && index < count; ++index) {
    if (!tiles[index].leaves_out(source)) return true;
  }
  return false;
}

class Tiling {
 public:
  Tiling(const Geometry& geometry, const Plan& plan, Workspace& workspace)
      : outputs(plan.axis[0].outputs * plan.axis[1].outputs * plan.axis[2].outputs),
        geometry_(geometry),
        axis_(plan.axis),
        output_point_(allocate<Index>(workspace, outputs)),
        tap_point_(allocate<Index>(workspace, geometry.taps)) {
    Index pitch = 1;
    for (int axis = kAxes - 1; axis >= 0; pitch *= geometry.axis[axis--].input) {
      cut_axis(axis, pitch, workspace);
    }
    const Axis* const axes = geometry.axis;
    number_points({axis_[0].outputs, axis_[1].outputs, axis_[2].outputs},
                  {axes[0].stride, axes[1].stride, axes[2].stride}, output_point_);
    number_points({axes[0].kernel, axes[1].kernel, axes[2].kernel}, {1, 1, 1}, tap_point_);
  }

  const Index outputs;  // Of one tile, on the map or not.

  // Lists the tiles of some slots in row-major order, and returns their number.
  Index list(Slots slots, Tile* tiles) const {
    Tile* next = tiles;
    for (Index slot = 0; slot < slots.count; ++slot) {
      for (std::int32_t depth = 0; depth < axis_[0].tiles; ++depth) {
        for (std::int32_t height = 0; height < axis_[1].tiles; ++height) {
          for (std::int32_t width = 0; width < axis_[2].tiles; ++width) {
            *next++ = {slots.list[slot], {depth, height, width}, 0, nullptr};
          }
        }
      }
    }
    return next - tiles;
  }

  // Tap t of output o reads the patch at output_point(o) + tap_point(t).
  Index output_point(Index output) const { return output_point_[output]; }
  Index tap_point(Index tap) const { return tap_point_[tap]; }

  // Calls body(first_point, line, columns) for each line of the patch. Point first_point + i reads
  // the input's pixel line + columns[i], or a zero if that is negative.
  template <class Body>
  FCL_INLINE void for_each_patch_line(const Tile& tile, const Body& body) const {
    const Index *depths = patch_of(tile, 0), *heights = patch_of(tile, 1);
    const Index* const columns = patch_of(tile, 2);
    Index point = 0;
    for (Index depth = 0; depth < axis_[0].points; ++depth) {
      for (Index height = 0; height < axis_[1].points; ++height, point += axis_[2].points) {
        body(point, depths[depth] + heights[height], columns);
      }
    }
  }

  // Calls body(point, pixel).
  template <class Body>
  FCL_INLINE void for_each_point(const Tile& tile, const Body& body) const {
    const Index width = axis_[2].points;
    for_each_patch_line(tile, [&](Index first_point, Index line, const Index* columns) FCL_LAMBDA {
#pragma GCC unroll 1
      for (Index column = 0; column < width; ++column) {
        body(first_point + column, line + columns[column]);
      }
    });
  }

  // Calls body(output, pixel, coordinates) for each of the tile's outputs that lies on the map.
  template <class Body>
  FCL_INLINE void for_each_output(const Tile& tile, const Body& body) const {
    const Span depths = span_of(tile, 0), heights = span_of(tile, 1), widths = span_of(tile, 2);
    const Axis* const axes = geometry_.axis;
    Index at[kAxes];
    for (Index depth = 0; depth < depths.count; ++depth) {
      at[0] = depths.first + depth * axes[0].dilation;
      for (Index height = 0; height < heights.count; ++height) {
        at[1] = heights.first + height * axes[1].dilation;
        const Index output = (depth * axis_[1].outputs + height) * axis_[2].outputs;
        const Index line = (at[0] * axes[1].output + at[1]) * axes[2].output;
        at[2] = widths.first;
#pragma GCC unroll 1
        for (Index width = 0, step = axes[2].dilation; width < widths.count;
             ++width, at[2] += step) {
          body(output + width, line + at[2], at);
        }
      }
    }
  }

  Index outputs_on_map(const Tile& tile) const {
    return span_of(tile, 0).count * span_of(tile, 1).count * span_of(tile, 2).count;
  }

  // The tile's place among those of its slot.
  Index number_of(const Tile& tile) const {
    return (tile.index[0] * axis_[1].tiles + tile.index[1]) * axis_[2].tiles + tile.index[2];
  }

 private:
  // A tile's outputs along an axis. They are `dilation` apart.
  struct Span {
    Index first, count;
  };

  Span span_of(const Tile& tile, int axis) const { return spans_[axis][tile.index[axis]]; }
  const Index* patch_of(const Tile& tile, int axis) const {
    return patches_[axis] + tile.index[axis] * axis_[axis].points;
  }

  void cut_axis(int number, Index pitch, Workspace& workspace) {
    const Axis& axis = geometry_.axis[number];
    const AxisPlan& plan = axis_[number];
    Span* span = spans_[number] = allocate<Span>(workspace, plan.tiles);
    Index* source = patches_[number] = allocate<Index>(workspace, plan.tiles * plan.points);
    const Index grids = plan.algorithm == kDirect ? 1 : axis.dilation;
    for (Index start = 0; start < axis.output; start += grids * plan.outputs) {
      for (Index first = start; first < min(start + grids, axis.output); ++first, ++span) {
        *span = {first, min(plan.outputs, ceil_div(axis.output - first, grids))};
        for (Index point = 0; point < plan.points; ++point, ++source) {
          const bool is_read = point < (span->count - 1) * axis.stride + axis.kernel;
          *source = is_read ? tap_source(axis, first, point, geometry_.padding_mode) : kOutside;
          if (*source != kOutside) *source *= pitch;
        }
      }
    }
  }

  void number_points(const Index (&counts)[kAxes], const Index (&steps)[kAxes],
                     Index* points) const {
    for (Index line = 0; line < counts[0] * counts[1]; ++line) {
      const Index depth = line / counts[1] * steps[0], height = line % counts[1] * steps[1];
      const Index first = (depth * axis_[1].points + height) * axis_[2].points;
      for (Index width = 0; width < counts[2]; ++width) *points++ = first + width * steps[2];
    }
  }

  const Geometry& geometry_;
  const AxisPlan* const axis_;
  Span* spans_[kAxes];
  Index* patches_[kAxes];  // For each tile and point, what that axis adds to the pixel's number.
  Index* const output_point_;
  Index* const tap_point_;
};

}  // namespace fcl::FCL_TARGET::conv::blocked
