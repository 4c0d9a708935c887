#include "conv/batching.h"

#include <algorithm>

#include "conv/cost.h"

namespace fcl::conv {
namespace {

// A group has enough pixels for GEMMs of full height: 96 tiles of about 40. Small weights
// are cheap to read again, and then a third of that keeps the maps in cache too.
constexpr Index kGroupPixels = 4096;

// Smaller maps than this share a slot, so that the last, partly empty panel is a small part of it.
constexpr Index kLeastSlotPanels = 4;

// A shard is started once and packs no weights of its own, so it needs little work to repay it.
constexpr double kWorthAShard = 120000;

// Each shard has its own weight gradient. Larger ones cost more to add up than shards gain.
constexpr Index kLargeWeightBytes = 4 << 20;

// The cost model leaves out the barriers of cooperating threads, and the maps that move between
// their caches. Measured on two cores, those add from a twentieth to a half. With large weights
// they add nothing: steps are long, and each thread reads only its share of the weights.
constexpr double kCooperationCost = 1.15;

// What a caller who caches weights is assumed to get out of them.
constexpr Index kCachedCalls = 16;

Batching split(const Workload& workload, const Layout& layout, Index shards) {
  const Index slots = ceil_div(workload.batch, layout.slot_samples);
  const Index threads = shards > 1 ? 1 : workload.threads, shard_slots = ceil_div(slots, shards);
  const Index pixels = workload.weight_bytes > kSmallWeightBytes ? kGroupPixels : kGroupPixels / 3;
  const Index slot_pixels = layout.slot_samples * workload.pixels;
  const Index wanted = (threads * pixels + slot_pixels / 2) / slot_pixels;
  const Index group = even_part(shard_slots, overrides().group ? overrides().group : wanted);
  return {layout, slots, shards, threads, group, ceil_div(shard_slots, group)};
}

struct Choice {
  Batching batching;
  double cycles;
};

Choice best_split(const Workload& workload, const Estimator& estimate, const Layout& layout) {
  const Batching together = split(workload, layout, 1);
  const bool has_large_weights = workload.weight_bytes > kLargeWeightBytes;
  const double cycles =
      estimate(together) * (workload.threads > 1 && !has_large_weights ? kCooperationCost : 1);
  Index shards = std::min(workload.threads, together.slots);
  if (overrides().shards)
    return {overrides().shards == 1 ? together : split(workload, layout, shards), cycles};
  if (workload.trains_weights && has_large_weights) shards = 1;
  if (shards == 1) return {together, cycles};

  const double work = estimate(split(workload, layout, shards)) * shards;
  shards = Index(std::min<double>(shards, work / kWorthAShard));
  if (shards <= 1) return {together, cycles};
  const Batching apart = split(workload, layout, shards);
  const double apart_cycles = estimate(apart);
  return apart_cycles < cycles ? Choice{apart, apart_cycles} : Choice{together, cycles};
}

}  // namespace

Batching choose_batching(const Workload& workload, const Estimator& estimate,
                         const Layout* layout) {
  if (layout) return best_split(workload, estimate, *layout).batching;
  const Choice blocked = best_split(workload, estimate, {false, 1});
  if (overrides().layout == 1) return blocked.batching;
  const Index wanted = kLeastSlotPanels * kPanelVectors * workload.lanes / workload.pixels;
  const Index slot_samples = workload.may_share_slots ? even_part(workload.batch, wanted) : 1;
  const Choice nchw = best_split(workload, estimate, {true, slot_samples});
  return overrides().layout == 2 || nchw.cycles < blocked.cycles ? nchw.batching : blocked.batching;
}

Request request_for(const Batching& batching, Index lanes, Index steps, bool cached) {
  Request request{};
  request.layout = batching.layout;
  request.lanes = lanes;
  request.threads = batching.threads;
  request.slots = batching.group;
  request.runs = steps * batching.groups;
  request.weight_uses = request.runs * batching.shards * (cached ? kCachedCalls : 1);
  request.max_growth = kMaxGrowth;
  return request;
}

}  // namespace fcl::conv
