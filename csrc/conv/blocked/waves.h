// How the backward pass shares a run's tiles: among teams of threads, and in each team a *wave* at
// a time, which is as many tiles as are transformed before their GEMMs run.
#pragma once

#include "conv/blocked/engine.h"

namespace fcl::FCL_TARGET::conv::blocked {

// Consecutive tiles of one team, and the row of the first among those of the team's wave.
struct WaveRows {
  const Tile* tiles;
  Index count;
  Row first;
};

class Wave {
 public:
  Wave(const Plan& plan, const Tile* tiles, Index tile_count, Index number)
      : plan_(plan), tiles_(tiles), tile_count_(tile_count), number_(number) {}

  static Index count(const Plan& plan, Index tiles) {
    return ceil_div(ceil_div(tiles, plan.teams), plan.wave_rows);
  }

  // Of all waves. A team with none gives the next team's.
  const Tile& first_tile(Index team) const { return tiles_[tile_count_ * team / plan_.teams]; }

  WaveRows of_team(Index team) const {
    const Range all = nth_part({0, tile_count_}, team, plan_.teams);
    const Index first = min(all.begin + number_ * plan_.wave_rows, all.end);
    return {tiles_ + first, min(plan_.wave_rows, all.end - first), {team, 0}};
  }

  // Calls body(rows, part, parts, worker) on even shares of the tiles. If there are too few tiles
  // for the threads, each share is visited for several parts of the channels.
  template <class Body>
  void for_each_share(const Body& body) const {
    const Index team_threads = plan_.threads / plan_.teams;
    const Index shares = min(plan_.wave_rows, team_threads), parts = team_threads / shares;
    parallel_for(plan_.teams * shares * parts, plan_.threads, [&](Index item, Index worker) {
      const Index share = item / parts;
      const WaveRows all = of_team(share / shares);
      const WaveRows rows = cut(all, nth_part({0, all.count}, share % shares, shares));
      if (rows.count > 0) body(rows, item % parts, parts, worker);
    });
  }

  // Calls body(rows, panel, worker) for each GEMM.
  template <class Body>
  void for_each_gemm(Range panels, const Body& body) const {
    const Index row_blocks = ceil_div(of_team(plan_.teams - 1).count, plan_.mc);
    parallel_for(
        plan_.teams * row_blocks * panels.size(), plan_.threads, [&](Index item, Index worker) {
          const Index row_block = item / panels.size(), first = row_block % row_blocks * plan_.mc;
          const WaveRows all = of_team(row_block / row_blocks);
          if (first >= all.count) return;
          body(cut(all, {first, min(first + plan_.mc, all.count)}),
               panels.begin + item % panels.size(), worker);
        });
  }

 private:
  static WaveRows cut(const WaveRows& all, Range some) {
    return {all.tiles + some.begin, some.size(), {all.first.owner, some.begin}};
  }

  const Plan& plan_;
  const Tile* const tiles_;
  const Index tile_count_, number_;
};

}  // namespace fcl::FCL_TARGET::conv::blocked
