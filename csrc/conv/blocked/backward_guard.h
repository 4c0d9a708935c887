// The backward pass's accuracy guard. A gradient has no natural scale, so its rules are relative.
//
// - A tile whose gradient is all zeros is skipped, and points that no nonzero gradient reaches are
//   marked, so that they stay exactly zero. Optimisers such as Adam would scale noise up to full
//   steps.
// - A tile falls back to the direct algorithm if its gradient has an outlier, an infinity, or a NaN
//   that would spread to other pixels.
// - A source's share of the weight gradient falls back where the source and the gradient are large
//   at different pixels. The error grows with the product of their sizes, and the result does not.
//   All of it falls back if they never meet at some tap, whose gradient must be exactly zero.
#pragma once

#include "conv/blocked/tile_norms.h"

namespace fcl::FCL_TARGET::conv::blocked {

enum class Verdict : std::uint8_t { kWinograd, kDirect, kSkip };

class BackwardGuard {
 public:
  BackwardGuard(const Engine& engine, Index most_tiles, Workspace& workspace)
      : engine_(engine),
        norms_(make_tile_norms(engine, kBuffers, workspace)),
        marks_(allocate<Mark>(workspace, most_tiles * engine.plan.points)),
        findings_(allocate<Finding>(workspace, most_tiles)) {}

  // Sets `marks`, and `left_out` for the sources that fall back. Only the sources whose weights
  // want a gradient are given. Adds the square of the error that their other tiles will cause to
  // `noise`.
  void review(Tile* tiles, Index count, const Maps& grad_output, const Sources& sources,
              double (&noise)[kSources]) const {
    for_each_tile_vector(engine_, count, [&](Range some, Index worker) {
      const TileNorms* const buffers = norms_ + worker * kBuffers;
      const Floats peak = examine_gradient(tiles, some, grad_output, buffers);
      for (int source = 0; source < kSources; ++source) {
        if (sources.maps[source])
          examine_source(tiles, some, *sources.maps[source], source, peak, buffers);
      }
    });
    for (Index first = 0; first < count; first += engine_.plan.tiles) {
      find_outliers(findings_ + first, grad_output, tiles[first].slot);
    }
    for (int source = 0; source < kSources; ++source) {
      if (sources.maps[source]) noise[source] += limit_noise(tiles, count, source);
    }
  }

  Verdict verdict(Index tile) const { return findings_[tile].verdict; }

 private:
  static constexpr Index kBuffers = 2;

  // Growth times these ratios stays under about 4,000 and 400. The first is for one large pixel,
  // which carries a fiftieth of a tile's error into each of the others.
  static constexpr float kOutlierGrowth = 4000, kNoiseGrowth = 400;
  // A weight gradient's relative error, per unit of growth, as measured on noise.
  static constexpr double kUnitError = 5e-8;

  struct Finding {
    Verdict verdict;
    float peak, least;  // Of the gradient's nonzero norms.
    // Of each source's share of the weight gradient at one tap: its expected square, and what that
    // would be if the source were the same all over the tile. The error follows the second.
    double signal[kSources], exposure[kSources];
    // A bit for each tap, modulo 64, at which the source and the gradient are both nonzero.
    std::uint64_t live_taps[kSources];
  };

  // Leaves the squares of the norms in buffers[0], in units of the peak, which it returns.
  Floats examine_gradient(Tile* all_tiles, Range some, const Maps& grad_output,
                          const TileNorms* buffers) const {
    Tile* const tiles = all_tiles + some.begin;
    const TileNorms &gradient = buffers[0], &reach = buffers[1];
    const Index outputs = engine_.tiling.outputs;
    gradient.read_outputs(tiles, some.size(), &grad_output);
    const Floats peak = gradient.peak(outputs);
    Floats least = broadcast(__builtin_inff());
    Bits nans{}, nonzeros{};
    for (Index output = 0; output < outputs; ++output) {
      const Floats norm = gradient[output];
      least = norm > 0 ? min(norm, least) : least;
      nans -= norm != norm;
      nonzeros -= norm != 0;
    }
    Bits has_zeros{};
    for (Index lane = 0; lane < some.size(); ++lane) {
      const Index on_map = engine_.tiling.outputs_on_map(tiles[lane]);
      const bool would_spread =
          (nans[lane] > 0 && nans[lane] < on_map) || peak[lane] == __builtin_inff();
      const Verdict verdict = nonzeros[lane] == 0 ? Verdict::kSkip
                              : would_spread      ? Verdict::kDirect
                                                  : Verdict::kWinograd;
      findings_[some.begin + lane] = {verdict, peak[lane], least[lane], {}, {}, {}};
      has_zeros[lane] = verdict == Verdict::kWinograd && nonzeros[lane] < on_map ? -1 : 0;
    }
    if (any(has_zeros)) {
      reach.fill(0);
      for (Index output = 0; output < outputs; ++output) {
        reach.for_each_in_window(output, [norm = gradient[output]](Floats& point)
                                             FCL_LAMBDA { point = larger_norm(point, norm); });
      }
      write_marks(tiles, some.size(), has_zeros, reach, engine_.plan.points,
                  marks_ + some.begin * engine_.plan.points,
                  [](float norm) FCL_LAMBDA { return norm == 0 ? Mark::kZero : Mark::kNone; });
    }
    square_relative_to(peak, gradient, outputs);
    return peak;
  }

  // NaN counts as zero here: either algorithm carries it into that channel's weight gradient.
  static Floats square_relative_to(Floats peak, const TileNorms& norms, Index count) {
    const Floats scale = 1 / peak;
    Floats total{};
    for (Index index = 0; index < count; ++index) {
      const Floats relative = without_nan(norms[index] * scale);
      total += norms[index] = relative * relative;
    }
    return total;
  }

  void examine_source(const Tile* tiles, Range some, const Maps& maps, int source,
                      Floats gradient_peak, const TileNorms* buffers) const {
    const TileNorms &gradient = buffers[0], &patch = buffers[1];
    patch.read_patches(tiles + some.begin, some.size(), maps);
    const Floats peak = patch.peak(engine_.plan.points);
    const Floats mean =
        square_relative_to(peak, patch, engine_.plan.points) / float(engine_.plan.points);
    const Tiling& tiling = engine_.tiling;
    Floats signal{}, exposure{};
    for (Index output = 0; output < tiling.outputs; ++output) exposure += gradient[output] * mean;
    MaskOf<Floats> live_taps[2] = {};
    for (Index tap = 0; tap < engine_.geometry.taps; ++tap) {
      const Floats* const shifted = &patch[tiling.tap_point(tap)];
      Floats at_tap{};
      for (Index output = 0; output < tiling.outputs; ++output) {
        at_tap += gradient[output] * shifted[tiling.output_point(output)];
      }
      signal += at_tap;
      live_taps[tap / 32 % 2] |= (at_tap > 0) & std::int32_t(1u << tap % 32);
    }
    for (Index lane = 0; lane < some.size(); ++lane) {
      Finding& finding = findings_[some.begin + lane];
      const double unit = double(peak[lane]) * gradient_peak[lane];
      const bool is_finite = peak[lane] < __builtin_inff();
      finding.live_taps[source] = std::uint64_t(std::uint32_t(live_taps[1][lane])) << 32 |
                                  std::uint32_t(live_taps[0][lane]);
      finding.signal[source] = is_finite ? unit * unit * signal[lane] / engine_.geometry.taps : 0;
      finding.exposure[source] = is_finite ? unit * unit * exposure[lane] : __builtin_inf();
    }
  }

  // The upper quartile of the positive values, rounded up to a power of two.
  template <class Get>
  static float upper_quartile(Index count, const Get& get) {
    constexpr int kExponents = 256, kMantissaBits = 23;
    Index histogram[kExponents] = {}, positives = 0;
    for (Index index = 0; index < count; ++index) {
      const float value = get(index);
      if (!(value > 0)) continue;
      ++histogram[Bits(broadcast(value))[0] >> kMantissaBits];
      ++positives;
    }
    int exponent = kExponents - 1;
    for (Index above = 0; exponent > 0 && 4 * (above += histogram[exponent]) <= positives;)
      --exponent;
    return Floats(Bits{} + (min(exponent + 1, kExponents - 1) << kMantissaBits))[0];
  }

  // An outlier is far above a pixel of its own tile, and above most tiles of its sample. Where many
  // are large, the error is small beside them, and falling back would only cost time.
  void find_outliers(Finding* findings, const Maps& grad_output, Index slot) const {
    const Index count = engine_.plan.tiles;
    const float ratio = kOutlierGrowth / engine_.plan.growth;
    float usual = -1;
    for (Finding* finding = findings; finding < findings + count; ++finding) {
      if (finding->verdict != Verdict::kWinograd || finding->peak <= ratio * finding->least)
        continue;
      if (usual < 0) {
        usual = count >= 4 ? upper_quartile(count, [&](Index tile) { return findings[tile].peak; })
                           : upper_quartile(grad_output.positions, [&](Index pixel) {
                               return grad_output.norms(slot)[pixel];
                             });
      }
      if (finding->peak > ratio * usual) finding->verdict = Verdict::kDirect;
    }
  }

  double limit_noise(Tile* tiles, Index count, int source) const {
    const auto for_each_finding = [&](const auto& body) {
      for (Index index = 0; index < count; ++index) {
        const Finding& finding = findings_[index];
        if (finding.verdict == Verdict::kWinograd)
          body(tiles[index], finding.signal[source], finding.exposure[source],
               finding.live_taps[source]);
      }
    };
    double signal = 0, exposure = 0, kept = 0;
    std::uint64_t silent_taps = ~std::uint64_t{0} >> max<Index>(64 - engine_.geometry.taps, 0);
    for_each_finding([&](Tile&, double own_signal, double own_exposure, std::uint64_t live_taps) {
      silent_taps &= ~live_taps;
      signal += own_signal;
      exposure += own_exposure;
    });
    const double growth = engine_.plan.growth,
                 ratio = kNoiseGrowth * kNoiseGrowth / (growth * growth);
    if (silent_taps) signal = 0;
    const bool is_safe = exposure <= ratio * signal;
    // If each tile that is kept meets this bound, their sum meets the one above.
    for_each_finding([&](Tile& tile, double own_signal, double own_exposure, std::uint64_t) {
      if (silent_taps) own_signal = 0;
      if (is_safe || own_exposure <= ratio / 2 * (own_signal + signal / count)) {
        kept += own_exposure;
      } else {
        tile.left_out |= 1 << source;
      }
    });
    return kept * engine_.geometry.taps * (kUnitError * growth) * (kUnitError * growth);
  }

  const Engine& engine_;
  const TileNorms* const norms_;
  Mark* const marks_;
  Finding* const findings_;
};

}  // namespace fcl::FCL_TARGET::conv::blocked
