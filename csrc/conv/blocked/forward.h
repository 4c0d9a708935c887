// The forward pass of one plan. For each MC tiles: transform their patches; then, for each panel,
// multiply, transform back, and hand the sums to the epilogue while they are in cache.
#pragma once

#include "conv/blocked/weights.h"

namespace fcl::FCL_TARGET::conv::blocked {

// Adds a source's share of one Winograd tile by the direct algorithm.
class ForwardFallback {
 public:
  ForwardFallback(const Engine& winograd, const Request& request, Memory memory)
      : winograd_(winograd),
        direct_(winograd.problem, fallback_plan(winograd.problem.shape, request, winograd.plan),
                false, memory.workspace),
        weights_(direct_, false, {0, direct_.output_rows}, memory),
        row_stride_(direct_.folded_taps * kLanes),
        rows_(allocate<float>(memory.workspace,
                              winograd.plan.threads * winograd.tiling.outputs * row_stride_)) {
    weights_.prepare();
  }

  // `sums` has a panel for each of the tile's outputs.
  void add(const Tile& tile, int source, const Maps& maps, Index panel, float* sums,
           Index worker) const {
    const Tiling& tiling = winograd_.tiling;
    float* const patch = winograd_.scratch(worker).transform;
    float* const rows = rows_ + worker * tiling.outputs * row_stride_;
    const Range blocks = direct_.blocks_of(source);
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      winograd_.gather<1>(tile, direct_.row_of(maps, tile.slot, block), 0, {patch, kLanes},
                          {address_of(patch), 0});
      const Index lanes = direct_.lanes_of(block), outputs = tiling.outputs,
                  row_stride = row_stride_;
      for (Index tap = 0; tap < direct_.folded_taps; ++tap) {
        const float* const from = patch + tiling.tap_point(tap) * kLanes;
        float* to = rows + tap * lanes;
        for (Index output = 0; output < outputs; ++output, to += row_stride) {
          store(to, load(from + tiling.output_point(output) * kLanes));
        }
      }
      gemm({rows, row_stride, weights_.kept(panel, block), kPanelFloats, sums, outputs,
            direct_.folded_taps * lanes, weights_.columns_of(panel).size(), true});
    }
  }

 private:
  const Engine& winograd_;
  const Engine direct_;
  Weights weights_;
  const Index row_stride_;
  float* const rows_;  // Each worker's im2col of one block of one tile.
};

class Forward {
 public:
  Forward(const Problem& problem, const Plan& plan, const Request& request, Memory memory)
      : engine(problem, plan, false, memory.workspace),
        plan_(engine.plan),
        request_(request),
        memory_(memory),
        patches_(engine.source_matrices(memory.workspace, plan.threads, plan.mc, plan.kc_blocks)),
        weights_(engine, false, {0, engine.output_rows}, memory),
        to_outputs_(engine.geometry, plan_, Domain::kOutputs, Direction::kFromPoints),
        workers_(allocate<Worker>(memory.workspace, plan.threads)) {
    for (Index worker = 0; worker < plan.threads; ++worker) {
      workers_[worker].sites =
          allocate<Site>(memory.workspace, max(plan.mc, engine.tiling.outputs));
    }
  }

  const Engine engine;

  // With `falls_back`, the direct algorithm adds the sources that a tile leaves out.
  void run(const Tile* tiles, Index count, bool falls_back, const Sources& sources,
           const Epilogue& epilogue) {
    if (sources.maps[0] || sources.maps[1]) weights_.prepare();
    if (falls_back && !fallback_)
      fallback_ = make<ForwardFallback>(memory_.workspace, engine, request_, memory_);
    const Index row_blocks = ceil_div(count, plan_.mc), panels = weights_.panels();
    for (Index worker = 0; worker < plan_.threads; ++worker) workers_[worker].row_block = -1;
    parallel_for(row_blocks * panels, plan_.threads, [&](Index item, Index worker) {
      const Index row_block = item / panels, panel = item % panels;
      const Range rows = nth_part({0, count}, row_block, row_blocks);
      Worker& own = workers_[worker];
      // Each worker transforms for itself, which costs less than waiting for another's results
      // and fetching them from its cache.
      if (own.row_block != row_block) {
        own.row_block = row_block;
        own.depth = engine.blocks_where([&](int source) {
          return needs_source(tiles + rows.begin, rows.size(), sources, source);
        });
        engine.write_patches(tiles + rows.begin, rows.size(), own.depth, sources, true, patches_,
                             {worker, 0}, worker);
      }
      weights_.multiply(patches_, {worker, 0}, rows.size(), panel, own.depth, worker);
      if (plan_.is_direct)
        return hand_over_pixels(tiles + rows.begin, rows.size(), panel, epilogue, worker);
      for (Index row = 0; row < rows.size(); ++row) {
        hand_over_tile(tiles[rows.begin + row], row, panel, sources, epilogue, worker);
      }
    });
  }

 private:
  struct alignas(64) Worker {
    Index row_block;  // The one whose patches it holds,
    Range depth;      // and which of their blocks.
    Site* sites;
  };

  void hand_over_pixels(const Tile* tiles, Index count, Index panel, const Epilogue& epilogue,
                        Index worker) const {
    Site* const sites = workers_[worker].sites;
    for (Index row = 0, first = 0; row < count; ++row) {
      sites[row] = {engine.tiling.number_of(tiles[row]), row * kPanelFloats};
      if (row + 1 < count && tiles[row + 1].slot == tiles[row].slot) continue;
      epilogue({tiles[row].slot, weights_.columns_of(panel), sites + first, row + 1 - first,
                engine.scratch(worker).sums, kLanes});
      first = row + 1;
    }
  }

  void hand_over_tile(const Tile& tile, Index row, Index panel, const Sources& sources,
                      const Epilogue& epilogue, Index worker) const {
    const Scratch& scratch = engine.scratch(worker);
    const Range columns = weights_.columns_of(panel);
    float* const outputs = scratch.elements;
    to_outputs_({scratch.sums + row * engine.sums_stride, kPanelFloats}, {outputs, kPanelFloats},
                columns.size(), scratch.transform);
    for (int source = 0; source < kSources; ++source) {
      if (tile.leaves_out(source))
        fallback_->add(tile, source, *sources.maps[source], panel, outputs, worker);
    }
    for (Index output = 0; tile.marks && output < engine.tiling.outputs; ++output) {
      if (tile.marks[output] == Mark::kNone) continue;
      const Floats known = broadcast(tile.marks[output] == Mark::kZero ? 0.0f : __builtin_nanf(""));
      unroll<kPanelVectors>([&](auto vector) FCL_LAMBDA {
        store(outputs + output * kPanelFloats + vector * kLanes, known);
      });
    }
    Site* const sites = workers_[worker].sites;
    Index count = 0;
    engine.tiling.for_each_output(tile, [&](Index output, Index pixel, const Index*) FCL_LAMBDA {
      sites[count++] = {pixel, output * kPanelFloats};
    });
    const Lookahead next{address_of(scratch.sums, (row + 1) * engine.sums_stride),
                         ceil_div(engine.sums_stride * sizeof(float), count)};
    epilogue({tile.slot, columns, sites, count, outputs, kLanes, next});
  }

  const Plan& plan_;
  const Request& request_;
  const Memory memory_;
  const PointMatrices patches_;
  Weights weights_;
  const Transform to_outputs_;
  Worker* const workers_;
  ForwardFallback* fallback_ = nullptr;  // Made when a tile first needs it.
};

}  // namespace fcl::FCL_TARGET::conv::blocked
