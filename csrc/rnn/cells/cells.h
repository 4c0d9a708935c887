// A cell is a struct with `forward` and `backward` for each stage, on one vector of values.
// They reach their operands through a *site*, `at`, so they serve every layout and dtype:
//
//   forward    sum(gate) = hidden_sum(gate) + input_sum(gate), the latter with the bias
//              carry(), has_parameter(), parameter(index), save(index, value)
//              an earlier stage: set_next_input(value), hand_on(index, value), which also saves it
//              the last stage: handed_on(index), set_carry(carry[, output_gate])
//   backward   saved(index), old_carry(), new_carry(), has_parameter(), parameter(index)
//              grad_hidden(), of what the stage gave to be convolved; grad_carry()
//              set_grad_sum(gate, value) or set_grad_sums(gate, of_input, of_hidden)
//              add_grad_parameter(index, value), set_grad_carry(value)
//
// `with` has the activations. A cell whose carry is not h also has `kOutputGate` and
// hidden(carry, output_gate, with). One with two stages also has next_input(at).
#pragma once

#include <tuple>

#include "rnn/cells/gru.h"
#include "rnn/cells/lstm.h"

namespace fcl::FCL_TARGET::rnn {

template <int Kind>
using CellOf = std::tuple_element_t<Kind, std::tuple<Lstm, Gru, GruResetAfter>>;  // As in kCells.

// Calls body(kind, stage) with both as constant expressions.
template <class Body>
FCL_INLINE void with_stage(int cell, int stage, const Body& body) {
  unroll<kCellCount>([&](auto kind) FCL_LAMBDA {
    unroll<kCells[decltype(kind){}].stages>([&](auto number) FCL_LAMBDA {
      if (kind == cell && number == stage) body(decltype(kind){}, number);
    });
  });
}

}  // namespace fcl::FCL_TARGET::rnn
