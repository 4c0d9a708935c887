// The kernels behind gate_step.h.
#pragma once

#include "rnn/gate_step.h"
#include "rnn/gates.h"
#include "simd/parallel.h"

namespace fcl::FCL_TARGET {

// One vector of channels at one pixel. `part` of `parts` picks a gate in a wider array.
template <class Wide>
struct Channels {
  using V = Vector<Wide>;
  Index row, first, hidden_channels;

  Index count() const { return hidden_channels - first; }
  Index offset(Index part, Index parts) const {
    return (row * parts + part) * hidden_channels + first;
  }
  Channels in_row(Index other) const { return {other, first, hidden_channels}; }

  FCL_INLINE V read(const Wide* array, Index part = 0, Index parts = 1) const {
    return array ? load_lanes(array + offset(part, parts), count()) : V{};
  }
  FCL_INLINE void write(Wide* array, V values, Index part = 0, Index parts = 1) const {
    if (array) store_lanes(array + offset(part, parts), values, count());
  }

  // A bfloat16 is the upper half of a float.
  using Bits = Vector<std::uint32_t>;
  typedef std::uint16_t Halves __attribute__((vector_size(FCL_VECTOR_BYTES / 2)));

  FCL_INLINE V read(const BFloat16* array, Index part = 0, Index parts = 1) const {
    Halves halves{};
    if (array) copy_halves(&halves, array + offset(part, parts));
    return V(__builtin_convertvector(halves, Bits) << 16);
  }
  FCL_INLINE void write(BFloat16* array, V values, Index part = 0, Index parts = 1) const {
    const Bits bits = Bits(values), nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    const Bits rounded = values == values ? nearest_even : bits | 0x400000;
    const Halves halves = __builtin_convertvector(rounded >> 16, Halves);
    if (array) copy_halves(array + offset(part, parts), &halves);
  }
  FCL_INLINE void copy_halves(void* to, const void* from) const {
    if (count() >= kLanes) {
      __builtin_memcpy(to, from, sizeof(Halves));
    } else {
      __builtin_memcpy(to, from, count() * sizeof(BFloat16));
    }
  }
};

// Calls body(channels, has_frame, peepholes) for every vector of the state.
template <class Wide, class Body>
void for_each_vector(const GateStep<Wide>& step, Index threads, const Body& body) {
  constexpr Index kItemValues = 4096;
  const Index rows = step.batch * step.pixels,
              item_rows = ceil_div(kItemValues, step.hidden_channels);
  parallel_for(ceil_div(rows, item_rows), threads, [&](Index item, Index) {
    for (Index row = item * item_rows; row < min((item + 1) * item_rows, rows); ++row) {
      const bool has_frame = !step.mask || step.mask[row / step.pixels];
      const Wide* peephole =
          step.peephole ? step.peephole + row % step.pixels * step.peephole_stride : nullptr;
      for (Index first = 0; first < step.hidden_channels; first += kLanesOf<Wide>) {
        const Channels<Wide> at{row, first, step.hidden_channels};
        Vector<Wide> peepholes[kPeepholes];
        unroll<kPeepholes>([&](auto gate) FCL_LAMBDA {
          peepholes[gate] = at.in_row(0).read(peephole, gate, kPeepholes);
        });
        body(at, has_frame, peepholes);
      }
    }
  });
}

template <class Narrow, class Wide>
void forward_gates(const ForwardGateStep<Narrow, Wide>& step, Index threads) {
  using V = Vector<Wide>;
  const Gates<false> gates(step.options, step.peephole != nullptr);
  const int* position = step.options.position;
  for_each_vector(
      step, threads,
      [&](const Channels<Wide>& at, bool has_frame, V(&peepholes)[kPeepholes]) FCL_LAMBDA {
        V values[kGates] = {}, cell = at.read(step.cell);
        if (has_frame) {
          unroll<kGates>([&](auto gate) FCL_LAMBDA {
            values[gate] = at.read(step.from_input, position[gate], kGates) +
                           at.read(step.from_hidden, position[gate], kGates) +
                           at.in_row(0).read(step.bias, position[gate], kGates);
          });
          gates.update_cell(values, cell, peepholes);
        }
        at.write(step.new_cell, cell);
        at.write(step.new_hidden,
                 has_frame ? gates.hidden(values[kOutputGate], cell) : at.read(step.hidden));
        unroll<kGates>([&](auto gate)
                           FCL_LAMBDA { at.write(step.gates, values[gate], gate, kGates); });
      });
}

template <class Narrow, class Wide>
void backward_gates(const BackwardGateStep<Narrow, Wide>& step, Index threads) {
  using V = Vector<Wide>;
  const Gates<false> gates(step.options, step.peephole != nullptr);
  const int* position = step.options.position;
  for_each_vector(
      step, threads,
      [&](const Channels<Wide>& at, bool has_frame, V(&peepholes)[kPeepholes]) FCL_LAMBDA {
        const V grad_hidden = at.read(step.from_later) + at.read(step.grad_new_hidden);
        V values[kGates] = {}, grad_cell = at.read(step.grad_new_cell);
        if (has_frame) {
          unroll<kGates>([&](auto gate)
                             FCL_LAMBDA { values[gate] = at.read(step.gates, gate, kGates); });
          gates.differentiate(values, at.read(step.cell), at.read(step.new_cell),
                              grad_hidden + at.read(step.grad_output), grad_cell, peepholes);
          for (int gate = 0; step.grad_peephole && gate < kPeepholes; ++gate) {
            at.write(step.grad_peephole,
                     at.read(step.grad_peephole, gate, kPeepholes) + peepholes[gate], gate,
                     kPeepholes);
          }
        }
        at.write(step.grad_cell, grad_cell);
        at.write(step.grad_hidden, has_frame ? V{} : grad_hidden);
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          at.write(step.grad_gates, values[gate], position[gate], kGates);
        });
      });
}

}  // namespace fcl::FCL_TARGET
