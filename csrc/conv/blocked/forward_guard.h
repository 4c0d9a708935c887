// The forward pass's accuracy guard. It decides tile by tile, and source by source, whether
// Winograd's rounding error is within the caller's Tolerance.
//
// It also marks the outputs that see only zeros, which must be exactly zero, and those that see a
// NaN. The NaN then stays out of the transform, which would spread it over the whole tile.
#pragma once

#include "conv/blocked/tile_norms.h"

namespace fcl::FCL_TARGET::conv::blocked {

class ForwardGuard {
 public:
  ForwardGuard(const Engine& engine, Index most_tiles, Workspace& workspace)
      : engine_(engine),
        norms_(make_tile_norms(engine, kBuffers, workspace)),
        marks_(allocate<Mark>(workspace, most_tiles * engine.tiling.outputs)),
        headroom_(allocate<float>(workspace, most_tiles * kSources)) {}

  // Sets `left_out` and `marks`, and counts the tiles that leave out each source.
  void review(Slots slots, Tile* tiles, Index count, const Sources& sources,
              const Tolerance& tolerance, Index (&fallbacks)[kSources]) const {
    fallbacks[0] = fallbacks[1] = 0;
    if (is_plainly_safe(slots, sources, tolerance)) return;
    for_each_tile_vector(engine_, count, [&](Range some, Index worker) {
      review_vector(tiles, some, sources, tolerance, norms_ + worker * kBuffers);
    });
    for (Index index = 0; index < count; ++index) {
      for (int source = 0; source < kSources; ++source)
        fallbacks[source] += tiles[index].leaves_out(source);
    }
  }

  // After a review, a growth that would do for three quarters of the tiles that left out a source.
  double headroom(const Tile* tiles, Index count, int source, Index fallbacks) const {
    double growth = engine_.plan.growth;
    for (Index above = 0; 4 * above < 3 * fallbacks && growth > 1;) {
      growth /= 1.25;
      above = 0;
      for (Index index = 0; index < count; ++index) {
        above += tiles[index].leaves_out(source) && headroom_[index * kSources + source] >= growth;
      }
    }
    return growth;
  }

 private:
  static constexpr Index kBuffers = kSources + 2;

  static float absolute_for(const Tolerance& tolerance, Index slot) {
    return tolerance.absolute / (tolerance.sensitivity ? tolerance.sensitivity[slot] : 1);
  }

  // Most runs of a recurrent layer have no large pixel, and a source with no pixel of zeros.
  bool is_plainly_safe(Slots slots, const Sources& sources, const Tolerance& tolerance) const {
    for (Index index = 0; index < slots.count; ++index) {
      bool may_be_zero = sources.maps[0] || sources.maps[1];
      for (int source = 0; source < kSources; ++source) {
        const Maps* const maps = sources.maps[source];
        if (maps == nullptr) continue;
        const float* const norms = maps->norms(slots.list[index]);
        const float limit = absolute_for(tolerance, slots.list[index]) /
                            (engine_.plan.growth * tolerance.gain[source]);
        int has_large = 0, has_zero = 0;
        for (Index pixel = 0; pixel < maps->positions; ++pixel) {
          has_large |= !(norms[pixel] < limit);
          has_zero |= norms[pixel] == 0;
        }
        if (has_large) return false;
        may_be_zero &= has_zero;
      }
      if (may_be_zero) return false;
    }
    return true;
  }

  void review_vector(Tile* all_tiles, Range some, const Sources& sources,
                     const Tolerance& tolerance, const TileNorms* buffers) const {
    Tile* const tiles = all_tiles + some.begin;
    const TileNorms &on_map = buffers[kSources], &seen = buffers[kSources + 1];
    on_map.read_outputs(tiles, some.size(), nullptr);
    for (int source = 0; source < kSources; ++source) {
      if (sources.maps[source])
        buffers[source].read_patches(tiles, some.size(), *sources.maps[source]);
    }

    Floats quietest = broadcast(__builtin_inff());
    Bits needs_marks{};
    for (Index output = 0; output < engine_.tiling.outputs; ++output) {
      Floats largest{}, possible_sum{};
      for (int source = 0; source < kSources; ++source) {
        if (sources.maps[source] == nullptr) continue;
        Floats own{};
        buffers[source].for_each_in_window(
            output, [&](Floats norm) FCL_LAMBDA { own = larger_norm(own, norm); });
        largest = larger_norm(largest, own);
        possible_sum += own * tolerance.gain[source];
      }
      const Bits is_on_map = on_map[output] != 0, is_ordinary = largest > 0;
      quietest = is_on_map & is_ordinary ? min(possible_sum, quietest) : quietest;
      needs_marks |= is_on_map & ~is_ordinary;
      seen[output] = largest;
    }
    write_marks(tiles, some.size(), needs_marks, seen, engine_.tiling.outputs,
                marks_ + some.begin * engine_.tiling.outputs, [](float norm) FCL_LAMBDA {
                  return norm > 0 ? Mark::kNone : norm == 0 ? Mark::kZero : Mark::kNan;
                });

    for (int source = 0; source < kSources; ++source) {
      if (sources.maps[source] == nullptr) continue;
      const Floats peak = buffers[source].peak(engine_.plan.points);
      for (Index lane = 0; lane < some.size(); ++lane) {
        const double largest_sum = double(peak[lane]) * tolerance.gain[source];
        const double bearable = max<double>(
            absolute_for(tolerance, tiles[lane].slot),
            tolerance.growth * min(double(tolerance.contrast) * quietest[lane], largest_sum));
        const bool is_finite = peak[lane] < __builtin_inff();
        if (is_finite && largest_sum * engine_.plan.growth <= bearable) continue;
        tiles[lane].left_out |= 1 << source;
        headroom_[(some.begin + lane) * kSources + source] = is_finite ? bearable / largest_sum : 0;
      }
    }
  }

  const Engine& engine_;
  const TileNorms* const norms_;
  Mark* const marks_;
  float* const headroom_;  // The growth that a tile could bear, for each source that it leaves out.
};

}  // namespace fcl::FCL_TARGET::conv::blocked
