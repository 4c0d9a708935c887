// x's share of the gates' sums for a span of steps, when it is not part of each stage's
// convolution: the hoisted input projection. See schedule.h. Its maps have a group's slots for each
// turn of a span.
#pragma once

#include "conv/storing.h"
#include "rnn/steps.h"

namespace fcl::FCL_TARGET::rnn {

class Projection {
 public:
  // Where the slots of a turn start.
  Index first_slot(Index turn) const { return turn % span_ * stride_; }
  bool begins_span(Index turn) const { return turn % span_ == 0; }

  const Maps sums;  // Or, backward, their gradient.

 protected:
  Projection(const Layer& layer, const Schedule& schedule, bool reads_input, Workspace& workspace)
      : sums(StateMaps{layer.sizes, schedule.batching, workspace}(max<Index>(schedule.span, 1),
                                                                  kCells[layer.cell.cell].gates)),
        span_(max<Index>(schedule.span, 1)),
        stride_(schedule.batching.group),
        list_(allocate<Index>(workspace, span_ * stride_)),
        input_(input_maps(layer, reads_input, workspace)) {}

  Maps input_maps(const Layer& layer, bool is_needed, Workspace& workspace) const {
    return {workspace, sums.layout, is_needed ? span_ * stride_ : 0, layer.sizes.in_channels,
            layer.sizes.input_geometry.input_pixels};
  }

  Range turns_from(const Group& group, Index turn) const {
    return {turn, min(turn + span_, group.layer.sizes.steps)};
  }

  // Calls body(turn, the group's slot, the slot here, positions) on some turns of `maps`.
  template <class Body>
  void for_each_stretch(const Group& group, Range turns, const Maps& maps, Index threads,
                        const Body& body) const {
    conv::for_each_stretch(
        maps, turns.size() * group.size, threads, [&](Index number, Range positions, Index) {
          const Index turn = turns.begin + number / group.size, slot = number % group.size;
          body(turn, slot, first_slot(turn) + slot, positions);
        });
  }

  void read_input(const Group& group, Range turns, bool measures, Index threads) const {
    for_each_stretch(group, turns, input_, threads,
                     [&](Index turn, Index slot, Index own, Range positions) {
                       if (!group.has_frame(turn, slot)) return;
                       input_.read(own, positions, group.frame(group.layer.input, turn, slot));
                       if (measures) input_.measure(own, positions);
                     });
  }

  const Index span_, stride_;
  Index* const list_;
  const Maps input_;
};

// An input that is already convolved is only copied, a step at a time.
class ForwardProjection : public Projection {
 public:
  ForwardProjection(const Layer& layer, const Schedule& schedule, conv::Memory memory)
      : Projection(layer, schedule, schedule.span > 0, memory.workspace),
        pass(schedule.span ? conv::make_forward(projection_problem(layer),
                                                schedule.projection_request, memory)
                           : nullptr),
        sensitivity_(allocate<float>(memory.workspace, span_ * stride_)) {}

  conv::ForwardPass* const pass;

  // Fills `sums` for the span that begins at `first_turn`.
  void run(const Group& group, Index first_turn, conv::Tolerance tolerance, Index threads) const {
    const Range turns = turns_from(group, first_turn);
    if (pass == nullptr) {
      return for_each_stretch(
          group, turns, sums, threads, [&](Index turn, Index slot, Index own, Range positions) {
            const auto frame = group.frame(group.layer.convolved_input, turn, slot);
            for (Index gate = 0; group.has_frame(turn, slot) && gate < sums.parts; ++gate) {
              sums.read(own, positions,
                        conv::part_of(frame, group.layer.cell.position[gate], sums.parts), gate);
            }
          });
    }
    read_input(group, turns, pass->reads_norms, pass->report.plan.threads);
    const conv::Slots slots = group.list_slots(turns, stride_, list_);
    for (Index index = 0; index < slots.count; ++index) {
      sensitivity_[slots.list[index]] = tolerance.sensitivity[slots.list[index] % stride_];
    }
    tolerance.sensitivity = sensitivity_;
    pass->run(slots, {{nullptr, &input_}}, tolerance, conv::StoreSums(sums, nullptr));
  }

 private:
  float* const sensitivity_;
};

class BackwardProjection : public Projection {
 public:
  BackwardProjection(const Layer& layer, const Schedule& schedule, const Gradients& gradients,
                     const View<float, 3>& grad_weight, conv::Memory memory)
      : Projection(layer, schedule, grad_weight.data, memory.workspace),
        pass(schedule.span
                 ? conv::make_backward(projection_problem(layer), schedule.projection_request,
                                       {{{}, grad_weight}}, memory)
                 : nullptr),
        gradients_(gradients),
        reads_input_(grad_weight.data),
        grad_input_(input_maps(layer, gradients.input.data, memory.workspace)) {}

  conv::BackwardPass* const pass;

  // Takes in `sums` for the span that begins at `first_turn`.
  void run(const Group& group, Index first_turn, Index threads) const {
    const Range turns = turns_from(group, first_turn);
    if (pass == nullptr) return write(group, turns, sums, gradients_.convolved_input, threads);
    threads = pass->report.plan.threads;
    if (reads_input_) read_input(group, turns, pass->reads_norms, threads);
    if (pass->reads_norms) {
      for_each_stretch(group, turns, sums, threads,
                       [&](Index turn, Index slot, Index own, Range positions) {
                         if (group.has_frame(turn, slot)) sums.measure(own, positions);
                       });
    }
    const Maps* const grad_input = gradients_.input.data ? &grad_input_ : nullptr;
    if (grad_input) {
      for_each_stretch(
          group, turns, grad_input_, threads,
          [&](Index, Index, Index own, Range positions) { grad_input_.clear(own, positions); });
    }
    pass->run(group.list_slots(turns, stride_, list_), sums, {{nullptr, &input_}},
              {{nullptr, grad_input}});
    if (grad_input) write(group, turns, grad_input_, gradients_.input, threads);
  }

 private:
  void write(const Group& group, Range turns, const Maps& maps, const View<float, 4>& array,
             Index threads) const {
    for_each_stretch(
        group, turns, maps, threads, [&](Index turn, Index slot, Index own, Range positions) {
          const auto frame = group.frame(array, turn, slot);
          if (!group.has_frame(turn, slot)) return maps.write_zeros(positions, frame);
          for (Index part = 0; part < maps.parts; ++part) {
            const Index position = maps.parts > 1 ? group.layer.cell.position[part] : 0;
            maps.write(own, positions, conv::part_of(frame, position, maps.parts), part);
          }
        });
  }

  const Gradients& gradients_;
  const bool reads_input_;
  const Maps grad_input_;
};

}  // namespace fcl::FCL_TARGET::rnn
