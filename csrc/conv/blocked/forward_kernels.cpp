// The forward pass in the blocked layout: lists the tiles, has the guard review them, and moves to
// a safer plan if that costs less than letting them fall back.
#include "conv/blocked/forward.h"
#include "conv/blocked/forward_guard.h"

namespace fcl::FCL_TARGET::conv::blocked {
namespace {

// All that belongs to one plan.
struct Planned {
  Planned(const Problem& problem, const Plan& plan, const Request& request, Memory memory)
      : forward(problem, plan, request, memory),
        tiles(allocate<Tile>(memory.workspace, request.slots * plan.tiles)),
        guard(plan.is_direct ? nullptr
                             : make<ForwardGuard>(memory.workspace, forward.engine,
                                                  request.slots * plan.tiles, memory.workspace)) {}

  Forward forward;
  Tile* const tiles;
  const ForwardGuard* const guard;
};

class GuardedForward final : public ForwardPass {
 public:
  GuardedForward(const Problem& problem, const Request& request, Memory memory)
      : problem_(problem), request_(request), memory_(memory) {
    adopt(choose_plan(problem_.shape, request_));
    ideal_cycles_ = report.plan.cycles;
  }

  void run(Slots slots, const Sources& sources, const Tolerance& tolerance,
           const Epilogue& epilogue) override {
    Index count, fallbacks[kSources];
    do {
      count = planned_->forward.engine.tiling.list(slots, planned_->tiles);
      fallbacks[0] = fallbacks[1] = 0;
      if (planned_->guard)
        planned_->guard->review(slots, planned_->tiles, count, sources, tolerance, fallbacks);
    } while (finds_better_plan(count, fallbacks));
    planned_->forward.run(planned_->tiles, count, fallbacks[0] || fallbacks[1], sources, epilogue);

    const double share = double(slots.count) / request_.slots;
    report.ideal_cycles += share * ideal_cycles_;
    report.cycles += share * plain_cycles_;
    report.tiles += count;
    report.largest_growth = max(report.largest_growth, report.plan.growth);
    for (int source = 0; source < kSources; ++source) {
      report.fallbacks[source] += fallbacks[source];
      report.cycles +=
          fallbacks[source] * fallback_tile_cycles(problem_.shape, kLanes, report.plan, source);
    }
  }

 private:
  void adopt(const Plan& plan) {
    report.plan = plan;
    planned_ = make<Planned>(memory_.workspace, problem_, plan, request_, memory_);
    reads_norms = !plan.is_direct;
    plain_cycles_ = cycles_without_fallbacks(problem_.shape, request_, plan);
  }

  // Plans again only when an eighth more of the tiles fall back than the last plan expected.
  bool finds_better_plan(Index count, const Index (&fallbacks)[kSources]) {
    bool has_grown = false;
    for (int source = 0; source < kSources; ++source) {
      const double expected = expected_fallback_share(request_, report.plan, source);
      if (fallbacks[source] <= (expected + 0.125) * count) continue;
      has_grown = true;
      request_.fallback_share[source] = double(fallbacks[source]) / count;
      request_.headroom[source] =
          planned_->guard->headroom(planned_->tiles, count, source, fallbacks[source]);
      report.limits[source] = true;
    }
    if (!has_grown) return false;
    request_.max_growth = report.plan.growth;
    const Plan plan = choose_plan(problem_.shape, request_);
    if (plan.growth == report.plan.growth) return false;
    adopt(plan);
    return true;
  }

  const Problem problem_;
  Request request_;
  const Memory memory_;
  Planned* planned_;
  double ideal_cycles_, plain_cycles_;
};

}  // namespace

ForwardPass* make_forward(const Problem& problem, const Request& request, Memory memory) {
  return make<GuardedForward>(memory.workspace, problem, request, memory);
}

}  // namespace fcl::FCL_TARGET::conv::blocked
