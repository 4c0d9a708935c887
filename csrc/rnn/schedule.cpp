#include "rnn/schedule.h"

#include <algorithm>

#include "conv/cost.h"
#include "conv/memo.h"

namespace fcl::rnn {
namespace {

using conv::Batching;

// For each vector of each gate: its activation, and its share of the state's update and layout.
constexpr double kGateCycles = 28;

// With more rows than this, a step's GEMMs hide the reading of their weights. A span has no more
// rows than the second, past which the projection gains nothing.
constexpr Index kMostRowsToProject = 32, kMostSpanRows = 256;
// Limits on a span's maps, as docs/cpu-kernels.md states them.
constexpr double kMaxSpanBytes = 48 << 20, kMaxSpanBytesWhenSaving = 8 << 20;

Index weight_bytes(const Sizes& sizes) {
  return kCells[sizes.cell].gates * sizes.hidden_channels *
         (sizes.hidden_channels + sizes.in_channels) * sizes.geometry.taps * Index{sizeof(float)};
}

conv::Shape stage_shape(const Sizes& sizes, int stage, bool projects) {
  const int* const first_gate = kCells[sizes.cell].first_gate;
  return {sizes.geometry,
          {sizes.hidden_channels, projects ? 0 : sizes.in_channels},
          sizes.hidden_channels,
          first_gate[stage + 1] - first_gate[stage],
          true};
}

conv::Shape projection_shape(const Sizes& sizes) {
  return {sizes.input_geometry,
          {0, sizes.in_channels},
          sizes.hidden_channels,
          kCells[sizes.cell].gates,
          false};
}

conv::Problem problem_of(const Layer& layer, const conv::Shape& shape, int first_gate) {
  conv::Problem problem{shape, {}, {}};
  for (int part = 0; part < shape.parts; ++part) {
    problem.first_row[part] = layer.cell.position[first_gate + part] * shape.channels;
  }
  for (const Source source : {kHidden, kInput}) {
    if (shape.source_channels[source]) problem.weight[source] = layer.weight[source];
  }
  return problem;
}

class Scheduler final : public conv::Estimator {
 public:
  Scheduler(const Sizes& sizes, const Demand& demand) : sizes_(sizes), demand_(demand) {}

  double operator()(const Batching& batching) const override { return best(batching).cycles; }

  Schedule best(const Batching& batching) const {
    const Index forced = conv::overrides().span;
    if (sizes_.in_channels == 0) return with_span(batching, 0);
    if (sizes_.has_geometry || kCells[sizes_.cell].keeps_input_apart || forced > 1) {
      return with_span(batching, forced ? forced : longest_span(batching));
    }
    const Schedule joint = with_span(batching, 0);
    if (forced || batching.layout.pixels_in_lanes) return joint;
    const Index span = longest_span(batching);
    if (span == 1) return joint;
    const Schedule projected = with_span(batching, span);
    return projected.cycles < joint.cycles ? projected : joint;
  }

 private:
  // About how many tiles a step has, if they are large.
  Index rows(const Batching& batching) const {
    return batching.group *
           ceil_div(batching.layout.slot_samples * sizes_.geometry.output_pixels, 49);
  }

  Index longest_span(const Batching& batching) const {
    // With fewer rows than two micro-kernels take, even small weights are read too often.
    const bool has_small_weights = weight_bytes(sizes_) <= conv::kSmallWeightBytes;
    if (rows(batching) > (has_small_weights ? 2 * conv::kMr : kMostRowsToProject)) return 1;
    const double floats =
        kCells[sizes_.cell].gates * sizes_.hidden_channels * sizes_.geometry.output_pixels +
        sizes_.in_channels * sizes_.input_geometry.input_pixels;
    const double step_bytes =
        floats * sizeof(float) * batching.group * batching.layout.slot_samples * batching.shards;
    const double most_bytes = sizes_.save_memory ? kMaxSpanBytesWhenSaving : kMaxSpanBytes;
    return conv::even_part(
        sizes_.steps, std::min(Index(most_bytes / step_bytes), kMostSpanRows / rows(batching)));
  }

  conv::Request request(const Batching& batching, Index runs, bool has_hidden,
                        bool has_input) const {
    conv::Request request = conv::request_for(batching, demand_.lanes, runs, demand_.cached);
    request.backward = demand_.backward;
    request.data_gradient[kHidden] = has_hidden && demand_.backward;
    request.data_gradient[kInput] = has_input && demand_.input_gradient;
    request.weight_gradient[kHidden] = has_hidden && demand_.weight_gradient[kHidden];
    request.weight_gradient[kInput] = has_input && demand_.weight_gradient[kInput];
    request.save_memory = sizes_.save_memory;
    request.epilogue_cycles = has_hidden ? kGateCycles : conv::costs().store_output;
    request.max_growth = demand_.max_growth;
    return request;
  }

  Schedule with_span(const Batching& batching, Index span) const {
    Schedule schedule{
        batching, span,  request(batching, sizes_.steps, true, span == 0 && sizes_.in_channels),
        {},       false, 0};
    const auto add = [&](const conv::Shape& shape, const conv::Request& request) {
      const conv::Plan plan = conv::choose_plan(shape, request);
      schedule.cycles += plan.cycles * request.runs;
      schedule.uses_winograd |= !plan.is_direct;
    };
    for (int stage = 0; stage < kCells[sizes_.cell].stages; ++stage) {
      add(stage_shape(sizes_, stage, span > 0), schedule.stage_request);
    }
    if (span == 0) return schedule;
    schedule.projection_request = request(batching, ceil_div(sizes_.steps, span), false, true);
    schedule.projection_request.slots *= span;
    add(projection_shape(sizes_), schedule.projection_request);
    return schedule;
  }

  const Sizes& sizes_;
  const Demand& demand_;
};

}  // namespace

Schedule choose_schedule(const Sizes& sizes, const Demand& demand) {
  return conv::memoised(std::pair(sizes, demand), [&] {
    const conv::Workload workload{
        demand.lanes,
        demand.threads,
        sizes.batch,
        sizes.geometry.output_pixels,
        weight_bytes(sizes),
        !sizes.has_mask,
        demand.weight_gradient[kHidden] || demand.weight_gradient[kInput]};
    const Scheduler scheduler(sizes, demand);
    return scheduler.best(
        conv::choose_batching(workload, scheduler, demand.backward ? &demand.layout : nullptr));
  });
}

conv::Problem stage_problem(const Layer& layer, int stage, bool projects) {
  return problem_of(layer, stage_shape(layer.sizes, stage, projects),
                    kCells[layer.cell.cell].first_gate[stage]);
}

conv::Problem projection_problem(const Layer& layer) {
  return problem_of(layer, projection_shape(layer.sizes), 0);
}

}  // namespace fcl::rnn
