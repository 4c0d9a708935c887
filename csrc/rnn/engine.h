// What the tiled passes share: sizes, scratch memory, and the transform of the frame [h, x], whose
// planes are those of h followed by those of x.
#pragma once

#include "rnn/passes.h"
#include "rnn/tiling.h"
#include "simd/prefetch.h"

namespace fcl::FCL_TARGET {

constexpr Index kPixelsAhead = 12;  // For prefetching: about two tiles further along the line.

// One worker's scratch memory.
struct Scratch {
  float* elements;   // A patch, a tile's outputs, or the taps of one plane of channels.
  float* transform;  // For Transform.
  float* sums;       // (points, rows, one block), with points sums_stride apart.
};

class Engine {
 public:
  Engine(const Layer& layer, const Plan& plan, Workspace& workspace)
      : layer(layer),
        plan(plan),
        hidden_planes(ceil_div(layer.hidden_channels, kLanes)),
        input_planes(ceil_div(layer.in_channels, kLanes)),
        first_input_plane(layer.weight_hh.data ? hidden_planes : 0),
        frame_channels(first_input_plane * kLanes + layer.in_channels),
        sums_stride(spread(max<Index>(plan.block_rows, kGradientChunk) * kBlockFloats)),
        tiling(layer, plan, workspace),
        peepholes(workspace, layer.peephole.data != nullptr, kPeepholes * hidden_planes,
                  layer.pixels),
        to_points_(Transform::of<&Winograd::data, Direction::kToPoints>(layer, plan)),
        scratch_(allocate<Scratch>(workspace, plan.threads)),
        samples_(allocate<Index>(workspace, layer.batch)) {
    for (Index worker = 0; worker < plan.threads; ++worker) {
      scratch_[worker] = {
          allocate<float>(workspace, max(plan.points, kLanes * layer.taps) * kBlockFloats),
          allocate<float>(workspace, Transform::scratch_floats(plan)),
          allocate<float>(workspace, plan.points * sums_stride)};
    }
    for (int gate = 0; layer.peephole.data && gate < kPeepholes; ++gate) {
      peepholes.read(0, {0, layer.pixels}, frame_of(layer.peephole).part(gate, kPeepholes),
                     gate * hidden_planes);
    }
  }

  const Layer& layer;
  const Plan& plan;
  const Index hidden_planes, input_planes;
  const Index first_input_plane;
  const Index frame_channels;  // Counts the unused lanes of h's last plane, but not of x's.
  const Index sums_stride;
  const Tiling tiling;
  const Planes peepholes;

  const Scratch& scratch(Index worker) const { return scratch_[worker]; }

  // The tiles are numbered over the samples that this lists.
  template <class IsPresent>
  void list_samples(const IsPresent& is_present) {
    active_samples_ = 0;
    for (Index sample = 0; sample < layer.batch; ++sample) {
      if (is_present(sample)) samples_[active_samples_++] = sample;
    }
  }

  void begin_step(Index step) {
    list_samples([&](Index sample) { return has_frame(layer, step, sample); });
  }

  Index active_samples() const { return active_samples_; }
  Index active_tiles() const { return active_samples_ * plan.tiles; }

  Index sample_of(const Tile& tile) const { return samples_[tile.slot]; }

  FCL_INLINE void load_peepholes(Index plane, Index pixel, Floats (&values)[kPeepholes]) const {
    unroll<kPeepholes>([&](auto gate) FCL_LAMBDA {
      values[gate] = load(peepholes.at(0, gate * hidden_planes + plane, pixel));
    });
  }

  template <class Body>
  void parallel(Index items, const Body& body) const {
    FCL_TARGET::parallel(items, plan.threads, body);
  }

  // Calls body(sample, pixels) on stretches of pixels that cover the batch.
  template <class Body>
  void for_each_stretch(const Body& body) const {
    constexpr Index kMostPixels = 1024, kLeastPixels = 16;  // A page, and a line, of each channel.
    const Index even_share = ceil_div(layer.batch * layer.pixels, plan.threads);
    const Index length = min(round_up(even_share, kLeastPixels), kMostPixels);
    const Index per_sample = ceil_div(layer.pixels, length), stretches = layer.batch * per_sample;
    const Index parts = min(stretches, 4 * plan.threads);
    parallel(parts, [&](Index part, Index) {
      const Range share = nth_part({0, stretches}, part, parts);
      for (Index stretch = share.begin; stretch < share.end; ++stretch) {
        const Index first = stretch % per_sample * length;
        body(stretch / per_sample, Range{first, min(first + length, layer.pixels)});
      }
    });
  }

  // Transforms some planes of the frame, for some tiles, into consecutive rows of `matrices`.
  // hidden_of(sample) is the first plane of the sample's h.
  template <class HiddenOf>
  void transform_frame(Range tiles, Range planes, const HiddenOf& hidden_of, const Planes& input,
                       const PointMatrices& matrices, Row first_row, Index worker) const {
    const Scratch& scratch = scratch_[worker];
    const Index chunk_planes = matrices.chunk() / kLanes;
    for (Index plane = planes.begin, count; plane < planes.end; plane += count) {
      const bool is_hidden = plane < first_input_plane;
      const Index end = min(is_hidden ? first_input_plane : planes.end, planes.end);
      count = min<Index>(min(end - plane, chunk_planes - plane % chunk_planes), kBlockVectors);
      float* row = matrices.at(first_row, plane * kLanes);
      tiling.for_each_tile(tiles, [&](Index, const Tile& tile) FCL_LAMBDA {
        const Index sample = sample_of(tile);
        const float* source = is_hidden ? hidden_of(sample) + plane * input.stride()
                                        : input.at(sample, plane - first_input_plane);
        const Elements<float> points{
            row, plan.points == 1 ? matrices.row_stride() : matrices.point_stride()};
        const Elements<float> patch =
            to_points_.is_identity() ? points : Elements<float>{scratch.elements, kBlockFloats};
        with_count(count, [&](auto vectors) FCL_LAMBDA {
          gather<decltype(vectors){}>(
              tile, source, input.stride(), patch,
              {address_of(row, matrices.row_stride()), points.stride * Index{sizeof(float)}});
        });
        if (!to_points_.is_identity())
          to_points_({patch.data, patch.stride}, points, count, scratch.transform);
        row += tile.count * matrices.row_stride();
      });
    }
  }

  // Calls body(count), for a count of 1 to kBlockVectors, as a constant expression.
  template <class Body>
  static FCL_INLINE void with_count(Index count, const Body& body) {
    unroll<kBlockVectors>([&](auto fewer) FCL_LAMBDA {
      constexpr int vectors = kBlockVectors - decltype(fewer){};
      if (count == vectors) body(Constant<vectors>{});
    });
  }

 private:
  template <int Vectors>
  FCL_INLINE void gather(const Tile& tile, const float* planes, Index plane_stride,
                         Elements<float> patch, Lookahead next_row) const {
    const Index line_points = plan.axis[2].points * tile.count, width = layer.map[2];
    tiling.for_each_patch_line(tile, [&](Index first_point, Index line,
                                         const Index* columns) FCL_LAMBDA {
      float* to = patch.data + first_point * patch.stride;
      for (Index point = 0; point < line_points; ++point, to += patch.stride) {
        next_row.fetch<Cache::kL1, ceil_div(Vectors * kLanes, 16)>();
        if (line == kOutside || columns[point] == kOutside) {
          unroll<Vectors>([&](auto vector) FCL_LAMBDA { store(to + vector * kLanes, Floats{}); });
          continue;
        }
        const float* from = planes + (line * width + columns[point]) * kLanes;
        unroll<Vectors>([&](auto vector) FCL_LAMBDA {
          store(to + vector * kLanes, load(from + vector * plane_stride));
        });
      }
    });
  }

  const Transform to_points_;
  Scratch* const scratch_;
  Index* const samples_;
  Index active_samples_ = 0;
};

}  // namespace fcl::FCL_TARGET
