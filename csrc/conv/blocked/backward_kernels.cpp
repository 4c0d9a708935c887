// The backward pass in the blocked layout: lists the tiles, has the guard review them, and gives
// the pixels of those that fall back to a second, direct plan.
#include "conv/blocked/backward.h"
#include "conv/blocked/backward_guard.h"

namespace fcl::FCL_TARGET::conv::blocked {
namespace {

class GuardedBackward final : public BackwardPass {
 public:
  GuardedBackward(const Problem& problem, const Request& request, const WeightGradients& gradients,
                  Memory memory)
      : problem_(problem),
        request_(request),
        memory_(memory),
        target_{gradients, false},
        main_(problem_, choose_plan(problem.shape, request), request, target_, memory),
        plan_(main_.engine.plan),
        tiles_(allocate<Tile>(memory.workspace, request.slots * plan_.tiles)),
        guard_(plan_.is_direct
                   ? nullptr
                   : make<BackwardGuard>(memory.workspace, main_.engine,
                                         request.slots * plan_.tiles, memory.workspace)) {
    report.plan = plan_;
    report.largest_growth = plan_.growth;
    reads_norms = guard_ != nullptr;
  }

  void run(Slots slots, const Maps& grad_output, const Sources& all_sources,
           const Sources& grad_sources) override {
    const Sources sources = target_.gradients.needed_of(all_sources);
    Index count = main_.engine.tiling.list(slots, tiles_);
    report.tiles += count;
    report.ideal_cycles += plan_.cycles * slots.count / request_.slots;
    report.cycles += plan_.cycles * slots.count / request_.slots;
    if (guard_) {
      guard_->review(tiles_, count, grad_output, sources, report.gradient_noise);
      fall_back(count, Verdict::kDirect, grad_output, sources, grad_sources);
      fall_back(count, Verdict::kWinograd, grad_output, sources, {});
      Index kept = 0;
      for (Index index = 0; index < count; ++index) {
        if (guard_->verdict(index) == Verdict::kWinograd) tiles_[kept++] = tiles_[index];
      }
      count = kept;
    }
    main_.run(tiles_, count, grad_output, sources, grad_sources);
  }

  void finish() override {
    main_.finish();
    if (direct_) direct_->finish();
  }

 private:
  // Runs what the tiles with one verdict need of the direct plan: all, or the sources left out.
  void fall_back(Index count, Verdict verdict, const Maps& grad_output, const Sources& sources,
                 const Sources& grad_sources) {
    const bool is_whole = verdict == Verdict::kDirect;
    Tile* next = nullptr;
    for (Index index = 0; index < count; ++index) {
      const Tile& tile = tiles_[index];
      if (guard_->verdict(index) != verdict || (!is_whole && !tile.left_out)) continue;
      if (next == nullptr) next = prepare_fallback();
      const std::uint8_t left_out = is_whole ? 0 : ~tile.left_out;
      main_.engine.tiling.for_each_output(tile, [&](Index, Index, const Index* at) {
        *next++ = {tile.slot,
                   {std::int32_t(at[0]), std::int32_t(at[1]), std::int32_t(at[2])},
                   left_out,
                   nullptr};
      });
      report.fallbacks[kGradientCause] += is_whole;
      for (int source = 0; source < kSources; ++source) {
        report.fallbacks[source] += tile.leaves_out(source);
        const int gemms = (sources.maps[source] && !(left_out >> source & 1)) +
                          (grad_sources.maps[source] != nullptr);
        report.cycles += gemms * fallback_tile_cycles(problem_.shape, kLanes, plan_, source);
      }
    }
    if (next) direct_->run(pixels_, next - pixels_, grad_output, sources, grad_sources);
  }

  Tile* prepare_fallback() {
    if (direct_ == nullptr) {
      const Plan plan = fallback_plan(problem_.shape, request_, plan_);
      direct_ = make<Backward>(memory_.workspace, problem_, plan, request_, target_, memory_);
      pixels_ = allocate<Tile>(memory_.workspace, request_.slots * plan.tiles);
    }
    return pixels_;
  }

  const Problem problem_;
  const Request request_;
  const Memory memory_;
  GradientTarget target_;
  Backward main_;
  const Plan& plan_;
  Tile* const tiles_;
  const BackwardGuard* const guard_;
  Backward* direct_ = nullptr;  // Made when a tile first needs it.
  Tile* pixels_ = nullptr;
};

}  // namespace

BackwardPass* make_backward(const Problem& problem, const Request& request,
                            const WeightGradients& gradients, Memory memory) {
  return make<GuardedBackward>(memory.workspace, problem, request, gradients, memory);
}

}  // namespace fcl::FCL_TARGET::conv::blocked
