#include "conv/accuracy.h"
#include "conv/op.h"
#include "conv/shards.h"
#include "conv/storing.h"

namespace fcl::FCL_TARGET::conv {
namespace {

// A convolution's output has no natural scale, so a tile's error is judged against what its
// quietest pixel sees. On the largest tile, that pixel may be 16 times quieter than the loudest.
constexpr Tolerance kTolerance{0, kMaxGrowth, 16, {1, 1}, nullptr};

// The output's relative error, per unit of growth, as measured on noise.
constexpr double kUnitError = 8e-8;

constexpr Index kFirstChannel[] = {0};

// What both passes have for one shard.
struct Shard {
  Shard(const Convolution& call, const Schedule& schedule, const Resources& resources,
        bool reads_input)
      : call(call),
        batching(schedule.batching),
        interrupts(resources.interrupts),
        slots(counting(resources.workspace, batching.group)),
        input(resources.workspace, batching.layout, reads_input ? batching.group : 0,
              call.problem.shape.source_channels[0], call.problem.shape.geometry.input_pixels),
        output(resources.workspace, batching.layout, batching.group, call.problem.shape.channels,
               call.problem.shape.geometry.output_pixels) {}

  template <class T>
  View<T, 3> from_slot(const View<T, 3>& array, Index slot) const {
    return from_sample(array, slot * batching.layout.slot_samples);
  }

  void read(const Maps& maps, const View<const float, 3>& array, Range group, bool measures,
            Index threads) const {
    for_each_stretch(maps, group.size(), threads, [&](Index slot, Range positions, Index) {
      maps.read(slot, positions, from_slot(array, group.begin + slot));
      if (measures) maps.measure(slot, positions);
    });
  }

  const Convolution& call;
  const Batching batching;
  Interrupts& interrupts;
  const Index* const slots;
  const Maps input, output;
};

struct ForwardShard : Shard {
  ForwardShard(const Convolution& call, const Schedule& schedule, const View<float, 3>& result,
               const Resources& resources)
      : Shard(call, schedule, resources, true),
        result(result),
        bias(resources.workspace, batching.layout, call.bias, output.channels, 1, kFirstChannel),
        pass(*make_forward(call.problem, schedule.request,
                           {resources.workspace, resources.weights})) {}

  void run(Range group) {
    interrupts.throw_if_pending();
    const Index threads = pass.report.plan.threads;
    read(input, call.input, group, pass.reads_norms, threads);
    pass.run({slots, group.size()}, {{&input, nullptr}}, kTolerance, StoreSums(output, &bias));
    for_each_stretch(output, group.size(), threads, [&](Index slot, Range positions, Index) {
      output.write(slot, positions, from_slot(result, group.begin + slot));
    });
    if (!pass.report.plan.is_direct) sample_sizes(group.size());
  }

  void finish() const {}

  // A few hundred pixels are enough to see whether the terms of the sums cancel.
  void sample_sizes(Index count) {
    const auto add_mean_square = [count](const Maps& maps, double& total) {
      const Index pixels = count * maps.positions, samples = min<Index>(pixels, 199);
      for (Index index = 0; index < samples; ++index) {
        const Index pixel = index * pixels / samples, slot = pixel / maps.positions,
                    position = pixel % maps.positions;
        maps.measure(slot, {position, position + 1});
        const double norm = maps.norms(slot)[position];
        if (norm < __builtin_inf()) total += norm * norm * count / samples;
      }
    };
    add_mean_square(input, input_square);
    add_mean_square(output, output_square);
  }

  const View<float, 3> result;
  const ChannelValues bias;
  ForwardPass& pass;
  double input_square = 0, output_square = 0;
};

struct BackwardShard : Shard {
  BackwardShard(const Convolution& call, const Schedule& schedule,
                const View<const float, 3>& incoming, const View<float, 3>& result,
                const WeightGradients& gradients, const ChannelSums* bias_sums, Index number,
                const Resources& resources)
      : Shard(call, schedule, resources, gradients.weight[0].data),
        incoming(incoming),
        result(result),
        reads_input(gradients.weight[0].data),
        bias_sums(bias_sums),
        first_share(number * count_shares(batching.threads)),
        grad_input(resources.workspace, batching.layout, result.data ? batching.group : 0,
                   input.channels, input.pixels),
        pass(*make_backward(call.problem, schedule.request, gradients,
                            {resources.workspace, resources.weights})) {}

  void run(Range group) {
    interrupts.throw_if_pending();
    const Index threads = pass.report.plan.threads;
    for_each_stretch(output, group.size(), threads, [&](Index slot, Range positions, Index share) {
      output.read(slot, positions, from_slot(incoming, group.begin + slot));
      if (pass.reads_norms) output.measure(slot, positions);
      for (Index row = 0; bias_sums && row < output.rows(); ++row) {
        Floats sum{};
        for (Index at = positions.begin; at < positions.end; ++at)
          sum += load(output.at(slot, row, at));
        bias_sums->add(first_share + share, row, sum);
      }
    });
    if (reads_input) read(input, call.input, group, pass.reads_norms, threads);
    if (result.data) read(grad_input, {}, group, false, threads);
    pass.run({slots, group.size()}, output, {{&input, nullptr}},
             {{result.data ? &grad_input : nullptr, nullptr}});
    if (!result.data) return;
    for_each_stretch(grad_input, group.size(), threads, [&](Index slot, Range positions, Index) {
      grad_input.write(slot, positions, from_slot(result, group.begin + slot));
    });
  }

  void finish() const { pass.finish(); }

  const View<const float, 3> incoming;
  const View<float, 3> result;
  const bool reads_input;
  const ChannelSums* const bias_sums;
  const Index first_share;
  const Maps grad_input;
  BackwardPass& pass;
};

Outcome forward(const Convolution& call, const View<float, 3>& output, const Resources& resources) {
  const Shape& shape = call.problem.shape;
  Demand demand{kLanes, resources.threads, call.batch, resources.cached, false, false,
                false,  kMaxGrowth};
  for (Report earlier{};;) {
    const Schedule schedule = choose_schedule(shape, demand);
    ForwardShard** const shards =
        run_shards<ForwardShard>(schedule.batching, resources, [&](Index) {
          return make<ForwardShard>(resources.workspace, call, schedule, output, resources);
        });
    Report report{};
    double input_square = 0, output_square = 0;
    for (Index number = 0; number < schedule.batching.shards; ++number) {
      add_to(report, shards[number]->pass.report);
      input_square += shards[number]->input_square;
      output_square += shards[number]->output_square;
    }
    count_redone(report, earlier);
    if (report.largest_growth <= 1) return {schedule.batching, report};
    RowNorms& norms = resources.weights.norms[0];
    if (norms.typical < 0)
      norms = measure_rows(call.problem.weight[0], ceil_div(shape.channels, 8), 1);
    const double error = kUnitError * report.largest_growth * norms.typical;
    const double noise = error * error * input_square * shape.channels / shape.source_channels[0];
    demand.max_growth = growth_for_result(output_square, noise, report.largest_growth);
    if (demand.max_growth == 0) return {schedule.batching, report};
    earlier = report;
  }
}

Outcome backward(const Convolution& call, const View<const float, 3>& grad_output,
                 const ConvolutionGradients& gradients, const Resources& resources) {
  const Shape& shape = call.problem.shape;
  Workspace& workspace = resources.workspace;
  Demand demand{kLanes,
                resources.threads,
                call.batch,
                resources.cached,
                true,
                gradients.input.data != nullptr,
                gradients.weight.data != nullptr,
                kMaxGrowth};
  for (Report earlier{};;) {
    const Schedule schedule = choose_schedule(shape, demand);
    const Batching& batching = schedule.batching;
    const ShardGradients weights({{gradients.weight, {}}}, batching, workspace);
    const ChannelSums bias(workspace, batching.layout,
                           batching.shards * count_shares(batching.threads), shape.channels, 1);
    BackwardShard** const shards =
        run_shards<BackwardShard>(batching, resources, [&](Index number) {
          return make<BackwardShard>(workspace, call, schedule, grad_output, gradients.input,
                                     weights[number], gradients.bias.data ? &bias : nullptr, number,
                                     resources);
        });
    weights.add_up();
    bias.write(gradients.bias, kFirstChannel);
    Report report{};
    for (Index number = 0; number < batching.shards; ++number)
      add_to(report, shards[number]->pass.report);
    count_redone(report, earlier);
    demand.max_growth =
        growth_for_gradient(gradients.weight, report.gradient_noise[0], report.largest_growth);
    if (demand.max_growth == 0) return {batching, report};
    earlier = report;
  }
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{kLanes, forward, backward};

}  // namespace fcl::FCL_TARGET::conv
