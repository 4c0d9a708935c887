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

  FCL_INLINE Site(const ForwardStage& step, const conv::Sums& sums, Index block)
      : first_sums_(sums.data + (block * kGates - sums.rows.begin) * sums.row_stride),
        sums_stride_(sums.row_stride),
        bias_(step.bias.at(block * kCell.gates)),
        projected_(step.projected
                       ? step.projected->at(step.first_projected + sums.slot, block * kCell.gates)
                       : nullptr),
        maps_stride_(step.carry.stride),
        has_parameter_(step.parameter.is_present),
        parameter_(step.parameter.of_block(block)),
        carry_(step.carry.at(sums.slot, block)),
        handed_on_(kCell.stages > 1 ? step.handed_on.at(sums.slot, block) : nullptr),
        result_(step.result.at(sums.slot, block)),
        records_(step.group, step.saved, step.turn, sums.slot, block) {}

  FCL_INLINE void move_to(const conv::Site& site) {
    position_ = site.position;
    sums_ = first_sums_ + site.offset;
    record_ = records_.at(position_);
  }

  FCL_INLINE void prefetch_later() const {
    const Index later = position_ + conv::kPositionsAhead;
    prefetch<Cache::kL1>(address_of(carry_, later * kLanes));
    prefetch<Cache::kL1>(address_of(result_, later * kLanes));
    if (records_.exist()) records_.template fetch<Cache::kL2>(later);
    if (projected_ == nullptr) return;
    unroll<kGates>([&](auto gate) FCL_LAMBDA {
      prefetch<Cache::kL2>(
          address_of(projected_, (kFirstGate + gate) * maps_stride_ + later * kLanes));
    });
  }

  FCL_INLINE Floats hidden_sum(int gate) const {
    return load(sums_ + (gate - kFirstGate) * sums_stride_);
  }
  FCL_INLINE Floats input_sum(int gate) const {
    return plus_projected(load(bias_ + gate * kLanes), gate);
  }
  FCL_INLINE Floats sum(int gate) const {
    return plus_projected(hidden_sum(gate) + load(bias_ + gate * kLanes), gate);
  }
  FCL_INLINE Floats carry() const { return load(here(carry_)); }
  FCL_INLINE bool has_parameter() const { return !Usual && has_parameter_; }
  FCL_INLINE Floats parameter(int index) const { return parameter_.at(index, position_); }

  FCL_INLINE void save(int index, Floats value) const {
    if (records_.exist()) record_.write(index, value);
  }
  FCL_INLINE void hand_on(int index, Floats value) const {
    store(here(handed_on_), value);
    save(index, value);
  }
  FCL_INLINE Floats handed_on(int) const { return load(here(handed_on_)); }
  FCL_INLINE void set_next_input(Floats value) const {
    store(here(result_), record_.only_used(value));
  }
  FCL_INLINE void set_carry(Floats value) const { set_carry(value, record_.only_used(value)); }
  FCL_INLINE void set_carry(Floats value, Floats output_gate) const {
    store(here(carry_), value);
    store(here(result_), output_gate);
    save(kCell.saved - 1, value);
  }
  FCL_INLINE Floats output_gate() const { return load(here(result_)); }

 private:
  template <class T>
  FCL_INLINE T* here(T* row) const {
    return row + position_ * kLanes;
  }
  FCL_INLINE Floats plus_projected(Floats sum, int gate) const {
    return projected_ ? sum + load(here(projected_) + gate * maps_stride_) : sum;
  }

  const float* const first_sums_;
  const Index sums_stride_;
  const float *const bias_, *const projected_;
  const Index maps_stride_;
  const bool has_parameter_;
  const Parameter::Rows parameter_;
  float *const carry_, *const handed_on_, *const result_;
  const Records<float, kCell.saved> records_;
  Index position_;
  const float* sums_;
  typename Records<float, kCell.saved>::Record record_;
};

template <int Kind, int Stage, bool Usual>
void run(const ForwardStage& step, const conv::Sums& sums) {
  using Cell = CellOf<Kind>;
  using Here = Site<Kind, Stage, Usual>;
  const Activations<Usual> with(step.group.layer.cell);
  const conv::Site *const first = sums.sites, *const end = first + sums.site_count;
  for (Index block = sums.rows.begin / Here::kGates; block < sums.rows.end / Here::kGates;
       ++block) {
    Here at(step, sums, block);
    Lookahead next = sums.next;
    for (const conv::Site* site = first; site < end; ++site) {
      at.move_to(*site);
      at.prefetch_later();
      next.fetch<Cache::kL1, 2 * conv::kPanelLines>();
      Cell::template forward<Stage>(at, with);
    }
    // In a loop of its own, the carry's activation does not wait for the gates' long latencies.
    if constexpr (!Here::kCell.carries_hidden) {
      for (const conv::Site* site = first; site < end; ++site) {
        at.move_to(*site);
        at.set_next_input(Cell::hidden(at.carry(), at.output_gate(), with));
      }
    }
  }
}

}  // namespace

ForwardFunction forward_function(int cell, int stage, bool is_usual) {
  ForwardFunction function = nullptr;
  with_stage(cell, stage, [&](auto kind, auto number) {
    function = is_usual ? run<kind, number, true> : run<kind, number, false>;
  });
  return function;
}

}  // namespace fcl::FCL_TARGET::rnn
