// How the backward pass shares a step's tiles: among teams of threads, a wave at a time.
#pragma once

#include "rnn/engine.h"

namespace fcl::FCL_TARGET {

// Consecutive tiles of one team, and the row of the first among those of the team's wave.
struct Run {
  Range tiles;
  Row first;
};

class Waves {
 public:
  explicit Waves(const Engine& engine) : engine_(engine), plan_(engine.plan) {}

  Index count() const {
    return ceil_div(ceil_div(engine_.active_tiles(), plan_.teams), plan_.wave_rows);
  }

  Range tiles_of(Index team, Index wave) const {
    const Range all = nth_part({0, engine_.active_tiles()}, team, plan_.teams);
    const Index first = min(all.begin + wave * plan_.wave_rows, all.end);
    return {first, min(first + plan_.wave_rows, all.end)};
  }

  Index max_shares() const { return plan_.threads; }

  // Calls body(share, run, part, parts, worker) on shares of a wave's tiles. If there are too
  // few tiles for the threads, each share is visited for several parts of the channels.
  template <class Body>
  void for_each_share(Index wave, const Body& body) const {
    const Index team_threads = plan_.threads / plan_.teams;
    const Index team_shares = min(plan_.wave_rows, team_threads),
                parts = team_threads / team_shares;
    engine_.parallel(plan_.teams * team_shares * parts, [&](Index item, Index worker) {
      const Index share = item / parts, team = share / team_shares;
      const Range all = tiles_of(team, wave),
                  tiles = nth_part(all, share % team_shares, team_shares);
      if (tiles.size() > 0)
        body(share, Run{tiles, {team, tiles.begin - all.begin}}, item % parts, parts, worker);
    });
  }

  // Calls body(run, block, worker) for each product of a wave: its rows and its block of columns.
  template <class Body>
  void for_each_product(Index wave, Range blocks, const Body& body) const {
    const Index team_runs = ceil_div(tiles_of(plan_.teams - 1, wave).size(), plan_.block_rows);
    engine_.parallel(plan_.teams * team_runs * blocks.size(), [&](Index item, Index worker) {
      const Index run = item / blocks.size(), team = run / team_runs;
      const Index first_row = run % team_runs * plan_.block_rows;
      const Range all = tiles_of(team, wave);
      const Range tiles{all.begin + first_row,
                        min(all.begin + first_row + plan_.block_rows, all.end)};
      if (tiles.size() > 0)
        body(Run{tiles, {team, first_row}}, blocks.begin + item % blocks.size(), worker);
    });
  }

 private:
  const Engine& engine_;
  const Plan& plan_;
};

}  // namespace fcl::FCL_TARGET
