// The forward time loop. At each step, each stage convolves its input and x, and its pointwise
// function takes the sums as the convolution's epilogue.
#include "rnn/pointwise.h"
#include "rnn/projection.h"
#include "rnn/tolerance.h"

namespace fcl::FCL_TARGET::rnn {
namespace {

class Pointwise final : public conv::Epilogue {
 public:
  Pointwise(ForwardFunction function, const ForwardStage& stage)
      : function_(function), stage_(stage) {}

  void operator()(const conv::Sums& sums) const override { function_(stage_, sums); }

 private:
  const ForwardFunction function_;
  const ForwardStage stage_;
};

class ForwardShard {
 public:
  ForwardShard(const Layer& layer, const Schedule& schedule, const Results& results,
               const ErrorBudget& budget, const conv::Resources& resources,
               const StateMaps& state_maps)
      : layer_(layer),
        cell_(kCells[layer.cell.cell]),
        results_(results),
        budget_(budget),
        interrupts_(resources.interrupts),
        layout_(schedule.batching.layout),
        bias_(resources.workspace, layout_, layer.bias, layer.sizes.hidden_channels, cell_.gates,
              FirstChannels(layer).of_gate),
        parameter_(layer, layout_, resources.workspace),
        reads_input_(layer.input.data && schedule.span == 0),
        input_(resources.workspace, layout_, reads_input_ ? schedule.batching.group : 0,
               layer.sizes.in_channels, layer.sizes.geometry.input_pixels),
        hidden_{state_maps(), state_maps()},
        carry_(state_maps()),
        next_input_(state_maps(cell_.stages - 1)),
        handed_on_(state_maps(cell_.stages - 1)),
        list_(allocate<Index>(resources.workspace, schedule.batching.group)),
        sensitivity_(allocate<float>(resources.workspace, schedule.batching.group)) {
    const conv::Memory memory{resources.workspace, resources.weights};
    if (schedule.span > 0 || layer.convolved_input.data) {
      projection_ = conv::make<ForwardProjection>(resources.workspace, layer, schedule, memory);
    }
    for (int stage = 0; stage < cell_.stages; ++stage) {
      passes_[stage] = conv::make_forward(stage_problem(layer, stage, schedule.span > 0),
                                          schedule.stage_request, memory);
      functions_[stage] = forward_function(layer.cell.cell, stage, is_usual(layer, parameter_));
    }
    threads_ = passes_[0]->report.plan.threads;
    watches_ = schedule.uses_winograd;
  }

  void run(Range slots) {
    const Group group(layer_, layout_, slots);
    const Index steps = layer_.sizes.steps;
    for_each_stretch(group, [&](Index slot, Range positions) {
      hidden_[0].read(slot, positions, group.state(layer_.h_0, slot));
      if (cell_.carries_hidden) carry_.copy(slot, positions, hidden_[0]);
      if (!cell_.carries_hidden) carry_.read(slot, positions, group.state(layer_.c_0, slot));
      prepare_step(group, 0, slot, positions);
    });
    for (Index turn = 0; turn < steps; ++turn) {
      interrupts_.throw_if_pending();
      take_step(group, turn);
      for_each_stretch(group, [&](Index slot, Range positions) {
        write_output(group, turn, slot, positions);
        if (turn + 1 < steps) return prepare_step(group, turn + 1, slot, positions);
        hidden_after(turn).write(slot, positions, group.state(results_.h_n, slot));
        carry_.write(slot, positions, group.state(results_.c_n, slot));
      });
    }
  }

  void finish() const {}

  void add_to(Outcome& outcome, float& sensitivity) const {
    for (int stage = 0; stage < cell_.stages; ++stage)
      conv::add_to(outcome.stages, passes_[stage]->report);
    if (projection_ && projection_->pass)
      conv::add_to(outcome.projection, projection_->pass->report);
    sensitivity = max(sensitivity, largest_sensitivity_);
  }

 private:
  // There are two, since tiles read their neighbours' old state.
  const Maps& hidden_before(Index turn) const { return hidden_[turn % 2]; }
  const Maps& hidden_after(Index turn) const { return hidden_before(turn + 1); }

  template <class Body>
  void for_each_stretch(const Group& group, const Body& body) const {
    conv::for_each_stretch(carry_, group.size, threads_,
                           [&](Index slot, Range positions, Index) { body(slot, positions); });
  }

  void prepare_step(const Group& group, Index turn, Index slot, Range positions) const {
    if (!group.has_frame(turn, slot)) return;
    if (watches_) hidden_before(turn).measure(slot, positions);
    if (!reads_input_) return;
    input_.read(slot, positions, group.frame(layer_.input, turn, slot));
    if (watches_) input_.measure(slot, positions);
  }

  void take_step(const Group& group, Index turn) {
    for (Index slot = 0; slot < group.size; ++slot) {
      sensitivity_[slot] = watches_ && group.has_frame(turn, slot)
                               ? budget_.sensitivity(hidden_before(turn), carry_, slot)
                               : 1;
      largest_sensitivity_ = max(largest_sensitivity_, sensitivity_[slot]);
    }
    const conv::Tolerance tolerance = budget_.tolerance(sensitivity_, largest_sensitivity_);
    if (projection_ && projection_->begins_span(turn))
      projection_->run(group, turn, tolerance, threads_);

    const conv::Slots slots = group.list_slots({turn, turn + 1}, 0, list_);
    const bool has_hidden = turn > 0 || layer_.h_0.data;
    for (int stage = 0; stage < cell_.stages; ++stage) {
      if (stage > 0 && has_hidden && passes_[stage]->reads_norms) {
        for_each_stretch(group, [&](Index slot, Range positions) {
          if (group.has_frame(turn, slot)) next_input_.measure(slot, positions);
        });
      }
      const Maps& convolved = stage == 0 ? hidden_before(turn) : next_input_;
      const Maps& result = stage + 1 == cell_.stages ? hidden_after(turn) : next_input_;
      const Pointwise epilogue(functions_[stage], {group, turn, bias_, parameter_,
                                                   projection_ ? &projection_->sums : nullptr,
                                                   projection_ ? projection_->first_slot(turn) : 0,
                                                   carry_, handed_on_, result, results_.saved});
      passes_[stage]->run(slots,
                          {{has_hidden ? &convolved : nullptr, reads_input_ ? &input_ : nullptr}},
                          tolerance, epilogue);
    }
  }

  // A masked sample keeps its state.
  void write_output(const Group& group, Index turn, Index slot, Range positions) const {
    const auto frame = group.frame(results_.output, turn, slot);
    if (group.has_frame(turn, slot)) return hidden_after(turn).write(slot, positions, frame);
    hidden_after(turn).copy(slot, positions, hidden_before(turn));
    carry_.write_zeros(positions, frame);
  }

  const Layer& layer_;
  const CellTraits& cell_;
  const Results& results_;
  const ErrorBudget& budget_;
  Interrupts& interrupts_;
  const conv::Layout layout_;
  const conv::ChannelValues bias_;
  const Parameter parameter_;
  const bool reads_input_;
  const Maps input_, hidden_[2], carry_, next_input_, handed_on_;
  Index* const list_;
  float* const sensitivity_;
  ForwardProjection* projection_ = nullptr;
  conv::ForwardPass* passes_[kMaxStages];
  ForwardFunction functions_[kMaxStages];
  Index threads_;
  bool watches_;  // Whether any pass has Winograd tiles, whose guard reads the norms.
  float largest_sensitivity_ = 1;
};

}  // namespace

Outcome forward(const Layer& layer, const Results& results, const conv::Resources& resources) {
  Demand demand{kLanes, resources.threads, resources.cached, false, false, {},
                {},     conv::kMaxGrowth};
  Outcome outcome{choose_schedule(layer.sizes, demand), {}, {}, {}, 1};
  const ErrorBudget budget(layer, outcome.schedule.uses_winograd, resources);
  if (outcome.schedule.uses_winograd) demand.max_growth = budget.first_growth();
  if (demand.max_growth < conv::kMaxGrowth) {
    const double ideal_cycles = outcome.schedule.cycles;
    outcome.schedule = choose_schedule(layer.sizes, demand);
    outcome.restraint = outcome.schedule.cycles / ideal_cycles;
  }

  const conv::Batching& batching = outcome.schedule.batching;
  const StateMaps state_maps{layer.sizes, batching, resources.workspace};
  ForwardShard** const shards = conv::run_shards<ForwardShard>(batching, resources, [&](Index) {
    return conv::make<ForwardShard>(resources.workspace, layer, outcome.schedule, results, budget,
                                    resources, state_maps);
  });
  float sensitivity = 1;
  for (Index number = 0; number < batching.shards; ++number)
    shards[number]->add_to(outcome, sensitivity);
  outcome.notes = {kLanes, float(batching.layout.pixels_in_lanes),
                   float(batching.layout.slot_samples), float(budget.backward_growth(sensitivity))};
  return outcome;
}

}  // namespace fcl::FCL_TARGET::rnn
