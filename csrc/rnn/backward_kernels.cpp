// The backward time loop. At each step, each stage from the last to the first differentiates its
// pointwise function, and then its convolution carries that gradient to its input, x and the
// weights.
#include "conv/accuracy.h"
#include "rnn/pointwise.h"
#include "rnn/projection.h"

namespace fcl::FCL_TARGET::rnn {
namespace {

// The gradients that all shards add to.
struct Totals {
  conv::ShardGradients weights;
  conv::ChannelSums bias, channel_parameter;
};

class BackwardShard {
 public:
  BackwardShard(const Layer& layer, const Schedule& schedule, const ResultGradients& incoming,
                const Gradients& gradients, const Totals& totals, Index number,
                const conv::Resources& resources, const StateMaps& state_maps)
      : layer_(layer),
        cell_(kCells[layer.cell.cell]),
        incoming_(incoming),
        gradients_(gradients),
        totals_(totals),
        interrupts_(resources.interrupts),
        layout_(schedule.batching.layout),
        first_share_(number * conv::count_shares(schedule.batching.threads)),
        parameter_(layer, layout_, resources.workspace),
        reads_input_(schedule.stage_request.weight_gradient[kInput]),
        writes_input_(schedule.stage_request.data_gradient[kInput]),
        input_(input_maps(reads_input_, state_maps)),
        grad_input_(input_maps(writes_input_, state_maps)),
        first_hidden_(state_maps()),
        first_carry_(state_maps()),
        convolved_(state_maps(gradients.weight[kHidden].data || gradients.second_input.data)),
        grad_output_(state_maps(incoming.output.data != nullptr)),
        grad_result_(state_maps()),
        grad_carry_(state_maps()),
        grad_sums_{state_maps(1, cell_.first_gate[1]),
                   state_maps(cell_.stages - 1, cell_.gates - cell_.first_gate[1])},
        grad_parameter_(state_maps(gradients.pixel_parameter.data != nullptr, cell_.parameters)),
        list_(allocate<Index>(resources.workspace, schedule.batching.group)) {
    const conv::Memory memory{resources.workspace, resources.weights};
    conv::WeightGradients weights = totals.weights[number];
    if (gradients.convolved_input.data ||
        (schedule.span > 0 && (gradients.input.data || weights.weight[kInput].data))) {
      projection_ = conv::make<BackwardProjection>(resources.workspace, layer, schedule, gradients,
                                                   weights.weight[kInput], memory);
      weights.weight[kInput] = {};
    }
    for (int stage = 0; stage < cell_.stages; ++stage) {
      passes_[stage] = conv::make_backward(stage_problem(layer, stage, schedule.span > 0),
                                           schedule.stage_request, weights, memory);
      functions_[stage] = backward_function(layer.cell.cell, stage, is_usual(layer, parameter_));
    }
    threads_ = passes_[0]->report.plan.threads;
  }

  void run(Range slots) {
    const Group group(layer_, layout_, slots);
    for_each_stretch(
        group, [&](Index slot, Range positions, Index) { read_ends(group, slot, positions); });
    for (Index turn = layer_.sizes.steps - 1; turn >= 0; --turn) {
      interrupts_.throw_if_pending();
      for (int stage = cell_.stages - 1; stage >= 0; --stage) take_stage(group, turn, stage);
      if (projection_ && projection_->begins_span(turn)) projection_->run(group, turn, threads_);
    }
    for_each_stretch(
        group, [&](Index slot, Range positions, Index) { write_starts(group, slot, positions); });
  }

  void finish() const {
    for (int stage = 0; stage < cell_.stages; ++stage) passes_[stage]->finish();
    if (projection_ && projection_->pass) projection_->pass->finish();
  }

  void add_to(Outcome& outcome) const {
    for (int stage = 0; stage < cell_.stages; ++stage)
      conv::add_to(outcome.stages, passes_[stage]->report);
    if (projection_ && projection_->pass)
      conv::add_to(outcome.projection, projection_->pass->report);
  }

 private:
  Maps input_maps(bool is_needed, const StateMaps& like) const {
    return {like.workspace, layout_, is_needed ? like.batching.group : 0, like.sizes.in_channels,
            like.sizes.geometry.input_pixels};
  }

  template <class Body>
  void for_each_stretch(const Group& group, const Body& body) const {
    conv::for_each_stretch(grad_carry_, group.size, threads_, body);
  }

  // The first states, and the gradients of the last.
  void read_ends(const Group& group, Index slot, Range positions) const {
    if (!cell_.carries_hidden) first_hidden_.read(slot, positions, group.state(layer_.h_0, slot));
    first_carry_.read(slot, positions,
                      group.state(cell_.carries_hidden ? layer_.h_0 : layer_.c_0, slot));
    grad_result_.read(slot, positions, group.state(incoming_.h_n, slot));
    grad_carry_.read(slot, positions, group.state(incoming_.c_n, slot));
    if (gradients_.pixel_parameter.data) grad_parameter_.clear(slot, positions);
    if (writes_input_) grad_input_.clear(slot, positions);
  }

  void write_starts(const Group& group, Index slot, Range positions) const {
    write_input_gradient(group, 0, slot, positions);
    if (cell_.carries_hidden) grad_result_.add(slot, positions, grad_carry_);
    grad_result_.write(slot, positions, group.state(gradients_.h_0, slot));
    grad_carry_.write(slot, positions, group.state(gradients_.c_0, slot));
    for (int index = 0; gradients_.pixel_parameter.data && index < cell_.parameters; ++index) {
      const auto array = group.state(gradients_.pixel_parameter, slot);
      grad_parameter_.write(slot, positions, conv::part_of(array, index, cell_.parameters), index);
    }
  }

  void write_input_gradient(const Group& group, Index turn, Index slot, Range positions) const {
    if (!writes_input_ || turn == layer_.sizes.steps) return;
    grad_input_.write(slot, positions, group.frame(gradients_.input, turn, slot));
    if (turn > 0) grad_input_.clear(slot, positions);
  }

  void write_sums(const Group& group, Index turn, int stage, Index slot, Range positions) const {
    const auto frame = group.frame(gradients_.sums, turn, slot);
    for (Index part = 0; part < grad_sums_[stage].parts; ++part) {
      const Index position = layer_.cell.position[cell_.first_gate[stage] + part];
      grad_sums_[stage].write(slot, positions, conv::part_of(frame, position, cell_.gates), part);
    }
  }

  void read_step(const Group& group, Index turn, Index slot, Range positions) const {
    if (incoming_.output.data)
      grad_output_.read(slot, positions, group.frame(incoming_.output, turn, slot));
    if (!reads_input_) return;
    input_.read(slot, positions, group.frame(layer_.input, turn, slot));
    if (passes_[0]->reads_norms || passes_[cell_.stages - 1]->reads_norms)
      input_.measure(slot, positions);
  }

  void take_stage(const Group& group, Index turn, int stage) const {
    conv::BackwardPass& pass = *passes_[stage];
    const bool is_last = stage + 1 == cell_.stages, has_hidden = turn > 0 || layer_.h_0.data;
    const auto when = [](bool condition, const auto& object) {
      return condition ? &object : nullptr;
    };
    const Maps* const convolved = when(has_hidden && gradients_.weight[kHidden].data, convolved_);
    const bool shows_input = stage > 0 && gradients_.second_input.data;
    const BackwardStage pointwise{
        group,
        turn,
        incoming_.saved,
        parameter_,
        first_hidden_,
        first_carry_,
        when(is_last && incoming_.output.data, grad_output_),
        grad_result_,
        grad_carry_,
        shows_input ? &convolved_ : convolved,
        grad_sums_[stage],
        projection_ ? &projection_->sums : nullptr,
        projection_ ? projection_->first_slot(turn) : 0,
        when(gradients_.bias.data, totals_.bias),
        when(gradients_.channel_parameter.data, totals_.channel_parameter),
        when(gradients_.pixel_parameter.data, grad_parameter_)};
    for_each_stretch(group, [&](Index slot, Range positions, Index share) {
      // The later step's gradient is written here to save a parallel loop.
      if (is_last) write_input_gradient(group, turn + 1, slot, positions);
      if (!group.has_frame(turn, slot)) return;
      if (is_last) read_step(group, turn, slot, positions);
      functions_[stage](pointwise, slot, positions, first_share_ + share);
      if (gradients_.sums.data) write_sums(group, turn, stage, slot, positions);
      if (shows_input)
        convolved_.write(slot, positions, group.frame(gradients_.second_input, turn, slot));
      if (pass.reads_norms) grad_sums_[stage].measure(slot, positions);
      if (pass.reads_norms && convolved) convolved->measure(slot, positions);
    });
    const bool needs_grad_hidden =
        turn > 0 || (stage > 0 ? has_hidden : gradients_.h_0.data != nullptr);
    pass.run(group.list_slots({turn, turn + 1}, 0, list_), grad_sums_[stage],
             {{convolved, when(reads_input_, input_)}},
             {{when(needs_grad_hidden, grad_result_), when(writes_input_, grad_input_)}});
  }

  const Layer& layer_;
  const CellTraits& cell_;
  const ResultGradients& incoming_;
  const Gradients& gradients_;
  const Totals& totals_;
  Interrupts& interrupts_;
  const conv::Layout layout_;
  const Index first_share_;
  const Parameter parameter_;
  const bool reads_input_, writes_input_;
  const Maps input_, grad_input_, first_hidden_, first_carry_, convolved_;
  const Maps grad_output_, grad_result_, grad_carry_, grad_sums_[kMaxStages], grad_parameter_;
  Index* const list_;
  BackwardProjection* projection_ = nullptr;
  conv::BackwardPass* passes_[kMaxStages];
  BackwardFunction functions_[kMaxStages];
  Index threads_;
};

Outcome run_once(const Layer& layer, const Demand& demand, const ResultGradients& incoming,
                 const Gradients& gradients, const conv::Resources& resources) {
  Workspace& workspace = resources.workspace;
  Outcome outcome{choose_schedule(layer.sizes, demand), {}, {}, {}, 1};
  const conv::Batching& batching = outcome.schedule.batching;
  const CellTraits& cell = kCells[layer.cell.cell];
  const Index shares = batching.shards * conv::count_shares(batching.threads),
              channels = layer.sizes.hidden_channels;
  const Totals totals{
      {{{gradients.weight[kHidden], gradients.weight[kInput]}}, batching, workspace},
      {workspace, batching.layout, gradients.bias.data ? shares : 0, channels, cell.gates},
      {workspace, batching.layout, gradients.channel_parameter.data ? shares : 0, channels,
       cell.parameters}};
  const StateMaps state_maps{layer.sizes, batching, workspace};
  BackwardShard** const shards =
      conv::run_shards<BackwardShard>(batching, resources, [&](Index number) {
        return conv::make<BackwardShard>(workspace, layer, outcome.schedule, incoming, gradients,
                                         totals, number, resources, state_maps);
      });
  for (Index number = 0; number < batching.shards; ++number) shards[number]->add_to(outcome);
  totals.weights.add_up();
  totals.bias.write(gradients.bias, FirstChannels(layer).of_gate);
  totals.channel_parameter.write(gradients.channel_parameter, FirstChannels(layer).of_parameter);
  return outcome;
}

// The growth on which to run the pass again, or zero if the weights' gradients are accurate.
double safer_growth(const Outcome& outcome, const Gradients& gradients) {
  double least = 0;
  for (const conv::Report* report : {&outcome.stages, &outcome.projection}) {
    for (const Source source : {kHidden, kInput}) {
      const double growth = conv::growth_for_gradient(
          gradients.weight[source], report->gradient_noise[source], report->largest_growth);
      if (growth > 0 && (least == 0 || growth < least)) least = growth;
    }
  }
  return least;
}

}  // namespace

Outcome backward(const Layer& layer, const ResultGradients& incoming, const Gradients& gradients,
                 const conv::Resources& resources) {
  const Notes& notes = incoming.notes;
  Demand demand{
      kLanes,
      resources.threads,
      resources.cached,
      true,
      gradients.input.data != nullptr,
      {gradients.weight[kHidden].data != nullptr, gradients.weight[kInput].data != nullptr},
      {Index(notes.pixels_in_lanes), Index(notes.slot_samples)},
      notes.max_growth};
  for (conv::Report earlier{};;) {
    Outcome outcome = run_once(layer, demand, incoming, gradients, resources);
    conv::count_redone(outcome.stages, earlier);
    demand.max_growth = safer_growth(outcome, gradients);
    if (demand.max_growth == 0) return outcome;
    earlier = outcome.stages;
  }
}

}  // namespace fcl::FCL_TARGET::rnn
