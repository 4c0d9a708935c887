// The kernels behind gate_step.h, and the table of all the recurrent kernels.
#include "rnn/cells/cells.h"
#include "rnn/steps.h"

namespace fcl::FCL_TARGET::rnn {
namespace {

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

// What the sites of cells.h share in both directions.
template <int Kind, int Stage, class Wide>
struct DenseSite {
  using V = Vector<Wide>;
  static constexpr CellTraits kCell = kCells[Kind];
  static constexpr int kFirstGate = kCell.first_gate[Stage], kEndGate = kCell.first_gate[Stage + 1];
  static constexpr int kSums = kCell.saved - 1;

  const GateStep<Wide>& common;
  const Channels<Wide> at;

  FCL_INLINE bool has_parameter() const { return common.parameter != nullptr; }
  FCL_INLINE V parameter(int index) const {
    const Index offset = at.row % common.pixels * common.parameter_stride;
    return at.in_row(0).read(has_parameter() ? common.parameter + offset : nullptr, index,
                             kCell.parameters);
  }

  // A gate's place among all, and among those of its stage.
  FCL_INLINE int position(int gate) const { return common.options.position[gate]; }
  FCL_INLINE int stage_position(int gate) const {
    int before = 0;
    for (int other = kFirstGate; other < kEndGate; ++other)
      before += position(other) < position(gate);
    return before;
  }
};

template <int Kind, int Stage, class Narrow, class Wide>
struct ForwardSite : DenseSite<Kind, Stage, Wide> {
  using Base = DenseSite<Kind, Stage, Wide>;
  using Base::at, Base::kCell, Base::kSums, Base::position;
  using V = Vector<Wide>;

  const ForwardGateStep<Narrow, Wide>& step;

  FCL_INLINE V hidden_sum(int gate) const {
    return at.read(step.from_hidden, this->stage_position(gate), Base::kEndGate - Base::kFirstGate);
  }
  FCL_INLINE V input_sum(int gate) const {
    return at.read(step.from_input, position(gate), kCell.gates) +
           at.in_row(0).read(step.bias, position(gate), kCell.gates);
  }
  FCL_INLINE V sum(int gate) const { return hidden_sum(gate) + input_sum(gate); }
  FCL_INLINE V carry() const { return at.read(step.carry); }
  FCL_INLINE void save(int index, V value) const { at.write(step.sums, value, index, kSums); }
  FCL_INLINE void hand_on(int index, V value) const { save(index, value); }
  FCL_INLINE V handed_on(int index) const { return at.read(step.sums, index, kSums); }
  FCL_INLINE void set_next_input(V value) const { at.write(step.new_hidden, value); }
  FCL_INLINE void set_carry(V value) const {
    at.write(step.new_carry, value);
    set_next_input(value);
  }
  FCL_INLINE void set_carry(V value, V output_gate) const {
    at.write(step.new_carry, value);
    set_next_input(CellOf<Kind>::hidden(value, output_gate, Activations<false>(step.options)));
  }

  FCL_INLINE void run() {
    CellOf<Kind>::template forward<Stage>(*this, Activations<false>(step.options));
  }
  FCL_INLINE void skip() const {
    at.write(step.new_carry, carry());
    set_next_input(at.read(step.hidden));
    for (int index = 0; Stage == 0 && index < kSums; ++index) save(index, V{});
  }
};

template <int Kind, int Stage, class Narrow, class Wide>
struct BackwardSite : DenseSite<Kind, Stage, Wide> {
  using Base = DenseSite<Kind, Stage, Wide>;
  using Base::at, Base::kCell, Base::kSums, Base::position;
  using V = Vector<Wide>;

  const BackwardGateStep<Narrow, Wide>& step;

  FCL_INLINE V saved(int index) const { return at.read(step.sums, index, kSums); }
  FCL_INLINE V old_carry() const { return at.read(step.carry); }
  FCL_INLINE V new_carry() const { return at.read(step.new_carry); }
  FCL_INLINE V carried() const { return at.read(step.from_later) + at.read(step.grad_new_hidden); }
  FCL_INLINE V grad_hidden() const { return carried() + at.read(step.grad_output); }
  FCL_INLINE V grad_carry() const { return at.read(step.grad_new_carry); }
  FCL_INLINE void set_grad_carry(V value) const { at.write(step.grad_carry, value); }
  FCL_INLINE void set_grad_sum(int gate, V value) const { set_grad_sums(gate, value, value); }
  FCL_INLINE void set_grad_sums(int gate, V of_input, V of_hidden) const {
    at.write(step.grad_from_input, of_input, position(gate), kCell.gates);
    at.write(step.grad_from_hidden, of_hidden, this->stage_position(gate),
             Base::kEndGate - Base::kFirstGate);
  }
  FCL_INLINE void add_grad_parameter(int index, V value) const {
    const V total = at.read(step.grad_parameter, index, kCell.parameters) + value;
    at.write(step.grad_parameter, total, index, kCell.parameters);
  }

  FCL_INLINE void run() {
    CellOf<Kind>::template backward<Stage>(*this, Activations<false>(step.options));
    at.write(step.grad_hidden, V{});
  }
  FCL_INLINE void skip() const {
    set_grad_carry(grad_carry());
    at.write(step.grad_hidden, carried());
    for (int gate = Base::kFirstGate; gate < Base::kEndGate; ++gate) set_grad_sum(gate, V{});
  }
};

// Runs a site on every vector of the state, or skips it for a masked sample.
template <template <int, int, class, class> class Site, class Narrow, class Wide, class Step>
void run_sites(const Step& step, Index threads) {
  constexpr Index kItemValues = 4096;  // Several microseconds, which repay a parallel loop's item.
  const Index rows = step.batch * step.pixels,
              item_rows = ceil_div(kItemValues, step.hidden_channels);
  with_stage(step.options.cell, step.stage, [&](auto kind, auto stage) {
    using Here = Site<kind, stage, Narrow, Wide>;
    parallel_for(ceil_div(rows, item_rows), threads, [&](Index item, Index) {
      for (Index row = item * item_rows; row < min((item + 1) * item_rows, rows); ++row) {
        const bool has_frame = !step.mask || step.mask[row / step.pixels];
        for (Index first = 0; first < step.hidden_channels; first += kLanesOf<Wide>) {
          Here site{{step, {row, first, step.hidden_channels}}, step};
          has_frame ? site.run() : site.skip();
        }
      }
    });
  });
}

template <class Narrow, class Wide>
constexpr GateKernels<Narrow, Wide> kGateKernels{run_sites<ForwardSite, Narrow, Wide>,
                                                 run_sites<BackwardSite, Narrow, Wide>};

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{kLanes, forward, backward, kGateKernels<double, double>,
                       kGateKernels<BFloat16, float>};

}  // namespace fcl::FCL_TARGET::rnn
