// The direct algorithm with pixels in the lanes, for layers with too few channels to fill a vector
// or to repay Winograd's transforms. Its GEMMs take the weights as their left operand, and as their
// right one a panel of pixels with a row for each channel and tap (im2col). This file makes those.
#pragma once

#include "conv/padding.h"
#include "conv/passes.h"

namespace fcl::FCL_TARGET::conv::nchw {

// Rows at a time: 16 KB with eight lanes, which stay in the L1 cache.
constexpr Index kKc = 128;

// Calls body(rows) on equal chunks of `count` rows. Each but the last is a multiple of a panel.
template <class Body>
FCL_INLINE void for_each_chunk(Index count, const Body& body) {
  const Index length = round_up(ceil_div(count, max<Index>(ceil_div(count, kKc), 1)), kPanelFloats);
  for (Index first = 0; first < count; first += length)
    body(Range{first, min(first + length, count)});
}

// Where the maps keep their size, most of a tap's pixels lie at one offset: a row is then one
// masked load. All others, such as reflected ones, are *strays*, and are added one by one.
class Im2col {
 public:
  // If `transposed`, the panels are of input pixels, and their rows read the output's maps.
  Im2col(const Geometry& geometry, const Layout& layout, bool transposed, Index threads,
         Workspace& workspace)
      : panels(ceil_div(
            layout.slot_samples * (transposed ? geometry.input_pixels : geometry.output_pixels),
            kPanelFloats)),
        geometry_(geometry),
        samples_(layout.slot_samples),
        transposed_(transposed),
        offsets_(allocate<Index>(workspace, geometry.taps)),
        lanes_(allocate<std::uint64_t>(workspace, panels * geometry.taps)),
        first_stray_(allocate<Index>(workspace, panels * geometry.taps + 2)),
        masks_(allocate<Mask>(workspace, threads * geometry.taps * kPanelVectors)),
        rows_(allocate<float>(workspace, threads * kKc * kPanelFloats)) {
    const Index entries = panels * geometry.taps;
    __builtin_memset(lanes_, 0, entries * sizeof *lanes_);
    __builtin_memset(first_stray_, 0, (entries + 2) * sizeof *first_stray_);
    // A counting sort of the strays by panel and tap.
    for_each_run([&](Index entry, Index lane, Index, Index count, bool is_stray) {
      if (is_stray) ++first_stray_[entry + 2];
      if (!is_stray) lanes_[entry] |= ~std::uint64_t{0} >> (64 - count) << lane;
    });
    for (Index entry = 0; entry < entries; ++entry)
      first_stray_[entry + 2] += first_stray_[entry + 1];
    strays_ = allocate<Stray>(workspace, first_stray_[entries + 1]);
    if (first_stray_[entries + 1] == 0) return;
    for_each_run([&](Index entry, Index lane, Index source, Index, bool is_stray) {
      if (is_stray) strays_[first_stray_[entry + 1]++] = {lane, source};
    });
  }

  const Index panels;  // Of one slot.

  // Zeroes the pixels of a panel's rows that no tap reads, as a stride may leave. They would meet
  // only zeros, but NaN times zero is NaN.
  void clear_unread(Index panel, float* rows, Index count) const {
    std::uint64_t lanes = 0;
    const Index first = panel * geometry_.taps, end = first + geometry_.taps;
    for (Index entry = first; entry < end; ++entry) lanes |= lanes_[entry];
    if (lanes == ~std::uint64_t{0} >> (64 - kPanelFloats)) return;
    for (Index index = first_stray_[first]; index < first_stray_[end]; ++index) {
      lanes |= std::uint64_t{1} << strays_[index].lane;
    }
    for (Index vector = 0; vector < count * kPanelVectors; ++vector, rows += kLanes) {
      store(rows, Floats(Mask(load(rows)) & mask_of(lanes, vector % kPanelVectors)));
    }
  }

  // Call it before fill().
  void begin(Index panel, Index worker) const {
    Mask* mask = masks_ + worker * geometry_.taps * kPanelVectors;
    for (Index tap = 0; tap < geometry_.taps; ++tap) {
      const std::uint64_t lanes = lanes_[panel * geometry_.taps + tap];
      unroll<kPanelVectors>([&](auto vector) FCL_LAMBDA { *mask++ = mask_of(lanes, vector); });
    }
  }

  // Gives at most kKc of the rows (rows of the maps, taps), kPanelFloats apart.
  const float* fill(const Maps& maps, Index slot, Index panel, Range rows, Index worker) const {
    const Index taps = geometry_.taps, stride = maps.stride;
    const Mask* const masks = masks_ + worker * taps * kPanelVectors;
    const Index* const first_stray = first_stray_ + panel * taps;
    const bool has_strays = first_stray[0] != first_stray[taps];
    const Index first_pixel = keeps_size() ? panel * kPanelFloats : 0;
    float* const filled = rows_ + worker * kKc * kPanelFloats;
    const float* channel = maps.at(slot, rows.begin / taps);
    Index tap = rows.begin % taps;
    for (float* row = filled; row < filled + rows.size() * kPanelFloats; row += kPanelFloats) {
      const float* const source = channel + first_pixel + offsets_[tap];
      unroll<kPanelVectors>([&](auto vector) FCL_LAMBDA {
        store(row + vector * kLanes,
              Floats(Mask(load(source + vector * kLanes)) & masks[tap * kPanelVectors + vector]));
      });
      for (Index index = first_stray[tap]; has_strays && index < first_stray[tap + 1]; ++index) {
        row[strays_[index].lane] += channel[strays_[index].source];
      }
      if (++tap < taps) continue;
      prefetch<Cache::kL2, kPanelLines>(address_of(source, 2 * kPanelFloats));
      tap = 0;
      channel += stride;
    }
    return filled;
  }

 private:
  using Mask = MaskOf<Floats>;

  struct Stray {
    Index lane, source;
  };

  static FCL_INLINE Mask mask_of(std::uint64_t lanes, Index vector) {
    Mask bits;
    unroll<kLanes>([&](auto lane) FCL_LAMBDA { bits[int(lane)] = 1 << lane; });
    return (bits & std::int32_t(lanes >> vector * kLanes)) != 0;
  }

  bool keeps_size() const {
    for (const Axis& axis : geometry_.axis) {
      if (axis.stride != 1 || axis.input != axis.output) return false;
    }
    return true;
  }

  // Calls body(entry, lane, source pixel, count, is_stray) on runs of consecutive lanes, which
  // cover all that the rows read. `entry` numbers a panel and a tap. A stray is a run of one.
  template <class Body>
  void for_each_run(const Body& body) const {
    const auto [depths, heights, widths] = geometry_.axis;
    const PaddingMode mode = geometry_.padding_mode;
    const bool has_offsets = keeps_size();
    for (Index tap = 0; tap < geometry_.taps; ++tap) {
      const Index at[kAxes] = {tap / widths.kernel / heights.kernel,
                               tap / widths.kernel % heights.kernel, tap % widths.kernel};
      const auto shift = [&](int axis) {
        return at[axis] * geometry_.axis[axis].dilation - geometry_.axis[axis].padding;
      };
      const Index offset = (shift(0) * heights.input + shift(1)) * widths.input + shift(2);
      const bool is_on_map =
          has_offsets && offset < geometry_.input_pixels && -offset < geometry_.input_pixels;
      offsets_[tap] = !is_on_map ? 0 : transposed_ ? -offset : offset;
      const auto visit = [&](Index output, Index input, Index count, bool is_stray) {
        Index pixel = transposed_ ? input : output;
        for (const Index end = pixel + count; pixel < end; pixel += count) {
          count = min(end - pixel, kPanelFloats - pixel % kPanelFloats);
          body(pixel / kPanelFloats * geometry_.taps + tap, pixel % kPanelFloats,
               transposed_ ? output : input, count, is_stray);
        }
      };
      Index output = 0;
      for (Index sample = 0; sample < samples_; ++sample) {
        for (Index depth = 0; depth < depths.output; ++depth) {
          const Index layer = tap_source(depths, depth, at[0], mode);
          for (Index height = 0; height < heights.output; ++height, output += widths.output) {
            const Index line = tap_source(heights, height, at[1], mode);
            if (layer < 0 || line < 0) continue;
            const Index input =
                ((sample * depths.input + layer) * heights.input + line) * widths.input;
            const bool is_shifted = is_on_map && input + shift(2) == output + offset;
            for (Index width = 0; width < widths.output;) {
              const Index column = tap_source(widths, width, at[2], mode);
              const bool is_stray = !is_shifted || column != width + shift(2);
              const Index count = is_stray ? 1 : min(widths.output - width, widths.input - column);
              if (column >= 0) visit(output + width, input + column, count, is_stray);
              width += count;
            }
          }
        }
      }
    }
  }

  const Geometry& geometry_;
  const Index samples_;
  const bool transposed_;
  Index* const offsets_;        // For each tap, in pixels.
  std::uint64_t* const lanes_;  // For each panel and tap, a bit for each lane that reads there.
  Index* const first_stray_;    // For each panel and tap.
  Stray* strays_;
  Mask* const masks_;  // (workers, taps, one panel)
  float* const rows_;
};

// Calls body(slot, panel, vectors) on one of `shares` even shares of some slots' panels.
template <class Body>
void for_each_panel(Slots slots, Index positions, Index share, Index shares, const Body& body) {
  const Index panels = ceil_div(positions, kPanelVectors);
  const Range own = nth_part({0, slots.count * panels}, share, shares);
  for (Index item = own.begin, slot = item / panels, panel = item % panels; item < own.end;
       ++item) {
    body(slots.list[slot], panel, min<Index>(kPanelVectors, positions - panel * kPanelVectors));
    if (++panel < panels) continue;
    panel = 0;
    ++slot;
  }
}

}  // namespace fcl::FCL_TARGET::conv::nchw
