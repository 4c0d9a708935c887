#include "rnn/cells/cells.h"
#include "rnn/pointwise.h"
#include "rnn/records.h"

namespace fcl::FCL_TARGET::rnn {
namespace {

// The site of cells.h, for one block. It moves from position to position.
template <int Kind, int Stage, bool Usual>
class Site {
 public:
  static constexpr CellTraits kCell = kCells[Kind];
  static constexpr int kFirstGate = kCell.first_gate[Stage];
  static constexpr int kGates = kCell.first_gate[Stage + 1] - kFirstGate;

  FCL_INLINE Site(const BackwardStage& step, Index slot, Index block, Index previous_turn)
      : records_(step.group, step.saved, step.turn, slot, block),
        earlier_records_(step.group, previous_turn == Group::kNoTurn ? nullptr : step.saved,
                         previous_turn, slot, block),
        stride_(step.grad_carry.stride),
        has_parameter_(step.parameter.is_present),
        parameter_(step.parameter.of_block(block)),
        first_hidden_(step.first_hidden.at(slot, block)),
        first_carry_(step.first_carry.at(slot, block)),
        grad_output_(row_of(step.grad_output, slot, block)),
        grad_result_(step.grad_result.at(slot, block)),
        grad_carry_(step.grad_carry.at(slot, block)),
        convolved_(row_of(step.convolved, slot, block)),
        grad_sums_(step.grad_sums.at(slot, block * kGates)),
        grad_projected_(
            row_of(step.grad_projected, step.first_projected + slot, block * kCell.gates)),
        grad_parameter_(row_of(step.grad_pixel_parameter, slot, block * kCell.parameters)) {}

  FCL_INLINE void move_to(Index position) {
    position_ = position;
    record_ = records_.at(position);
    earlier_ = earlier_records_.at(position);
    records_.template fetch<Cache::kL1>(position + conv::kPositionsAhead);
    if (earlier_records_.exist())
      earlier_records_.template fetch<Cache::kL1>(position + conv::kPositionsAhead);
  }

  FCL_INLINE Floats saved(int index) const { return record_.read(index); }
  FCL_INLINE Floats new_carry() const { return saved(kCell.saved - 1); }
  FCL_INLINE Floats old_carry() const {
    return earlier_records_.exist() ? earlier_.read(kCell.saved - 1) : load(here(first_carry_));
  }
  FCL_INLINE bool has_parameter() const { return !Usual && has_parameter_; }
  FCL_INLINE Floats parameter(int index) const { return parameter_.at(index, position_); }
  FCL_INLINE Floats grad_hidden() const {
    const Floats carried = load(here(grad_result_));
    store(here(grad_result_), Floats{});
    return grad_output_ ? load(here(grad_output_)) + carried : carried;
  }
  FCL_INLINE Floats grad_carry() const { return load(here(grad_carry_)); }
  FCL_INLINE void set_grad_carry(Floats value) const { store(here(grad_carry_), value); }

  FCL_INLINE void set_grad_sum(int gate, Floats value) { set_grad_sums(gate, value, value); }
  FCL_INLINE void set_grad_sums(int gate, Floats of_input, Floats of_hidden) {
    of_input = record_.only_used(of_input);
    store(here(grad_sums_) + (gate - kFirstGate) * stride_, record_.only_used(of_hidden));
    if (grad_projected_) store(here(grad_projected_) + gate * stride_, of_input);
    bias_sums_[gate - kFirstGate] += of_input;
  }
  FCL_INLINE void add_grad_parameter(int index, Floats value) {
    parameter_sums_[index] += record_.only_used(value);
    if (grad_parameter_ == nullptr) return;
    float* const total = here(grad_parameter_) + index * stride_;
    store(total, load(total) + value);
  }

  template <class Functions>
  FCL_INLINE void rebuild_convolved(const Functions& with) const {
    using Cell = CellOf<Kind>;
    if (convolved_ == nullptr) return;
    Floats value;
    if constexpr (Stage > 0) {
      value = Cell::next_input(*this);
    } else if constexpr (kCell.carries_hidden) {
      value = old_carry();
    } else {
      value = earlier_records_.exist()
                  ? Cell::hidden(old_carry(), earlier_.read(Cell::kOutputGate), with)
                  : load(here(first_hidden_));
    }
    store(here(convolved_), value);
  }

  FCL_INLINE void add_sums(const BackwardStage& step, Index block, Index share) const {
    unroll<kGates>([&](auto gate) FCL_LAMBDA {
      if (step.grad_bias)
        step.grad_bias->add(share, block * kCell.gates + kFirstGate + gate, bias_sums_[gate]);
    });
    if (step.grad_channel_parameter == nullptr) return;
    unroll<kCell.parameters>([&](auto index) FCL_LAMBDA {
      step.grad_channel_parameter->add(share, block * kCell.parameters + index,
                                       parameter_sums_[index]);
    });
  }

 private:
  using Saved = Records<const float, kCell.saved>;

  static float* row_of(const Maps* maps, Index slot, Index row) {
    return maps ? maps->at(slot, row) : nullptr;
  }
  template <class T>
  FCL_INLINE T* here(T* row) const {
    return row + position_ * kLanes;
  }

  const Saved records_, earlier_records_;
  const Index stride_;
  const bool has_parameter_;
  const Parameter::Rows parameter_;
  const float *const first_hidden_, *const first_carry_, *const grad_output_;
  float *const grad_result_, *const grad_carry_, *const convolved_;
  float *const grad_sums_, *const grad_projected_, *const grad_parameter_;
  Index position_;
  typename Saved::Record record_, earlier_;
  Floats bias_sums_[kGates] = {}, parameter_sums_[kMaxParameters] = {};
};

template <int Kind, int Stage, bool Usual>
void run(const BackwardStage& step, Index slot, Range positions, Index share) {
  const Activations<Usual> with(step.group.layer.cell);
  const Index previous_turn = step.group.previous_turn(step.turn, slot);
  for (Index block = 0; block < step.grad_carry.blocks; ++block) {
    Site<Kind, Stage, Usual> at(step, slot, block, previous_turn);
    for (Index position = positions.begin; position < positions.end; ++position) {
      at.move_to(position);
      at.rebuild_convolved(with);
      CellOf<Kind>::template backward<Stage>(at, with);
    }
    at.add_sums(step, block, share);
  }
}

}  // namespace

BackwardFunction backward_function(int cell, int stage, bool is_usual) {
  BackwardFunction function = nullptr;
  with_stage(cell, stage, [&](auto kind, auto number) {
    function = is_usual ? run<kind, number, true> : run<kind, number, false>;
  });
  return function;
}

}  // namespace fcl::FCL_TARGET::rnn
