// What the passes of one plan share: its sizes, its tiles, scratch memory, and the GEMMs' left
// operands. The sources' blocks are numbered one after the other.
#pragma once

#include "conv/blocked/tiling.h"
#include "conv/winograd/transforms.h"

namespace fcl::FCL_TARGET::conv::blocked {

// A row of the matrices of an owner, which is a thread or a team of them.
struct Row {
  Index owner, index;
};

// A matrix at each point, as (owners, chunks, points, rows, blocks of the chunk). A chunk is the
// depth of one GEMM, so each reads its operand in the order in which it is stored.
class PointMatrices {
 public:
  struct Sizes {
    Index owners, points, rows, blocks, chunk_blocks, block_floats;
  };

  PointMatrices(Workspace& workspace, const Sizes& sizes)
      : points(sizes.points),
        chunk_blocks(sizes.chunk_blocks),
        block_floats(sizes.block_floats),
        row_stride(chunk_blocks * block_floats % 64 ? chunk_blocks * block_floats
                                                    : spread(chunk_blocks * block_floats)),
        point_stride(spread(sizes.rows * row_stride)),
        owner_stride_(ceil_div(sizes.blocks, chunk_blocks) * points * point_stride),
        data_(allocate<float>(workspace, sizes.owners * owner_stride_)) {}

  const Index points, chunk_blocks, block_floats, row_stride, point_stride;

  // The entry at the first point.
  float* at(Row row, Index block) const {
    return data_ + row.owner * owner_stride_ + block / chunk_blocks * points * point_stride +
           row.index * row_stride + block % chunk_blocks * block_floats;
  }

  // Where the chunk of `block` ends.
  Index chunk_end(Index block) const { return (block / chunk_blocks + 1) * chunk_blocks; }

 private:
  const Index owner_stride_;
  float* const data_;
};

// One worker's memory.
struct Scratch {
  float* elements;   // A patch, a tile's outputs, or the taps of one block.
  float* transform;  // For Transform.
  float* sums;       // (rows, points, one panel), with rows sums_stride apart.
};

class Engine {
 public:
  Engine(const Problem& problem, const Plan& chosen, bool backward, Workspace& workspace)
      : problem(problem),
        geometry(problem.shape.geometry),
        plan(chosen),
        tiling(geometry, plan, workspace),
        first_blocks(ceil_div(problem.shape.source_channels[0], kLanes)),
        blocks(first_blocks + ceil_div(problem.shape.source_channels[1], kLanes)),
        output_rows(problem.shape.parts * ceil_div(problem.shape.channels, kLanes)),
        gemm_points(plan.is_direct ? 1 : plan.points),
        folded_taps(plan.points / gemm_points),
        sums_stride(plan.is_direct && !backward ? kPanelFloats
                                                : spread(plan.points * kPanelFloats)),
        last_lanes_(problem.shape.source_channels[blocks > first_blocks] -
                    (blocks - 1 - (blocks > first_blocks ? first_blocks : 0)) * kLanes),
        to_points_(geometry, plan, Domain::kPatch, Direction::kToPoints),
        scratch_(allocate<Scratch>(workspace, plan.threads)) {
    for (Index worker = 0; worker < plan.threads; ++worker) {
      scratch_[worker] = {
          allocate<float>(workspace, max(plan.points, kLanes * geometry.taps) * kPanelFloats),
          allocate<float>(workspace, Transform::scratch_floats(plan)),
          allocate<float>(workspace,
                          max<Index>(plan.mc, backward ? kGradientRows : 0) * sums_stride)};
    }
  }

  const Problem& problem;
  const Geometry& geometry;
  const Plan plan;
  const Tiling tiling;
  const Index first_blocks, blocks;  // Of the first source, and of both.
  const Index output_rows;
  // The direct algorithm has one GEMM, with the taps folded into its depth.
  const Index gemm_points, folded_taps;
  const Index sums_stride;

  const Scratch& scratch(Index worker) const { return scratch_[worker]; }

  int source_of(Index block) const { return block >= first_blocks; }
  Range blocks_of(int source) const {
    return source ? Range{first_blocks, blocks} : Range{0, first_blocks};
  }
  // Those of the sources for which wanted(source) holds.
  template <class Wanted>
  Range blocks_where(const Wanted& wanted) const {
    return {wanted(0) ? 0 : first_blocks, wanted(1) ? blocks : first_blocks};
  }
  float* row_of(const Maps& maps, Index slot, Index block) const {
    return maps.at(slot, block - blocks_of(source_of(block)).begin);
  }

  // The depth has (taps, lanes) for each block. Only the very last leaves out its empty lanes.
  Index lanes_of(Index block) const { return block + 1 == blocks ? last_lanes_ : kLanes; }
  Index depth_of(Range some) const {
    return ((some.size() - 1) * kLanes + lanes_of(some.end - 1)) * folded_taps;
  }

  PointMatrices source_matrices(Workspace& workspace, Index owners, Index rows,
                                Index chunk_blocks) const {
    return {workspace, {owners, gemm_points, rows, blocks, chunk_blocks, folded_taps * kLanes}};
  }

  // Fills consecutive rows of `matrices` with some blocks of some tiles' patches. With `drop_nan`,
  // the NaN pixels of a tile that has marks count as zeros.
  void write_patches(const Tile* tiles, Index count, Range some, const Sources& sources,
                     bool drop_nan, const PointMatrices& matrices, Row first_row,
                     Index worker) const {
    for (Index block = some.begin, end; block < some.end; block = end) {
      const int source = source_of(block);
      const Maps* const maps = sources.maps[source];
      end = min(min(some.end, blocks_of(source).end), matrices.chunk_end(block));
      if (!plan.is_direct) end = min(end, block + kPanelVectors);
      float* row = matrices.at(first_row, block);
      for (const Tile* tile = tiles; tile < tiles + count; ++tile, row += matrices.row_stride) {
        if (maps == nullptr || tile->leaves_out(source)) {
          write_zeros(row, (end - block) * matrices.block_floats, matrices);
        } else if (plan.is_direct) {
          write_im2col(*tile, *maps, {block, end}, row);
        } else {
          write_winograd(*tile, *maps, {block, end}, drop_nan, matrices, row, scratch_[worker]);
        }
      }
    }
  }

  // Copies some blocks of a tile's patch, and prefetches `ahead` on the way.
  template <int Vectors>
  FCL_INLINE void gather(const Tile& tile, const float* rows, Index row_stride,
                         Elements<float> patch, Lookahead ahead) const {
    tiling.for_each_point(tile, [&](Index point, Index pixel) FCL_LAMBDA {
      ahead.fetch<Cache::kL1, ceil_div(Vectors * kLanes, 16)>();
      float* const to = patch.data + point * patch.stride;
      if (pixel < 0) {
        unroll<Vectors>([&](auto vector) FCL_LAMBDA { store(to + vector * kLanes, Floats{}); });
        return;
      }
      unroll<Vectors>([&](auto vector) FCL_LAMBDA {
        store(to + vector * kLanes, load(rows + pixel * kLanes + vector * row_stride));
      });
    });
  }

 private:
  static void write_zeros(float* row, Index floats, const PointMatrices& matrices) {
    for (Index offset = 0; offset < floats; offset += kLanes) {
      float* to = row + offset;
      for (Index point = 0; point < matrices.points; ++point, to += matrices.point_stride) {
        store(to, Floats{});
      }
    }
  }

  // In the last block, each tap's store overwrites the empty lanes of the tap before.
  void write_im2col(const Tile& tile, const Maps& maps, Range some, float* row) const {
    const float* const rows = row_of(maps, tile.slot, some.begin);
    const Index whole = some.size() - 1, last_lanes = lanes_of(some.end - 1);
    const Index stride = maps.stride, block_floats = folded_taps * kLanes;
    tiling.for_each_point(tile, [&](Index tap, Index pixel) FCL_LAMBDA {
      const auto read = [&](Index block) FCL_LAMBDA {
        return pixel < 0 ? Floats{} : load(rows + block * stride + pixel * kLanes);
      };
      for (Index block = 0; block < whole; ++block) {
        store(row + block * block_floats + tap * kLanes, read(block));
      }
      store(row + whole * block_floats + tap * last_lanes, read(whole));
    });
  }

  void write_winograd(const Tile& tile, const Maps& maps, Range some, bool drop_nan,
                      const PointMatrices& matrices, float* row, const Scratch& scratch) const {
    const Lookahead next_row{address_of(row, matrices.row_stride),
                             matrices.point_stride * Index{sizeof(float)}};
    with_vectors(some.size(), [&](auto vectors) FCL_LAMBDA {
      gather<decltype(vectors){}>(tile, row_of(maps, tile.slot, some.begin), maps.stride,
                                  {scratch.elements, kPanelFloats}, next_row);
    });
    if (drop_nan && tile.marks) {
      const float* const norms = maps.norms(tile.slot);
      tiling.for_each_point(tile, [&](Index point, Index pixel) FCL_LAMBDA {
        if (pixel < 0 || !__builtin_isnan(norms[pixel])) return;
        __builtin_memset(scratch.elements + point * kPanelFloats, 0, kPanelFloats * sizeof(float));
      });
    }
    to_points_({scratch.elements, kPanelFloats}, {row, matrices.point_stride}, some.size(),
               scratch.transform);
  }

  const Index last_lanes_;
  const Transform to_points_;
  Scratch* const scratch_;
};

}  // namespace fcl::FCL_TARGET::conv::blocked
