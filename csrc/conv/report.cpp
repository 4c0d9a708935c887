#include "conv/report.h"

namespace fcl::conv {

void add_to(Report& total, const Report& more) {
  if (total.plan.points == 0) total.plan = more.plan;
  if (more.largest_growth > total.largest_growth) total.largest_growth = more.largest_growth;
  total.cycles += more.cycles;
  total.ideal_cycles += more.ideal_cycles;
  total.tiles += more.tiles;
  for (int cause = 0; cause < kCauses; ++cause) {
    total.fallbacks[cause] += more.fallbacks[cause];
    total.limits[cause] |= more.limits[cause];
  }
  for (int source = 0; source < kSources; ++source) {
    total.gradient_noise[source] += more.gradient_noise[source];
  }
}

void count_redone(Report& report, const Report& earlier) {
  if (earlier.plan.points == 0) return;
  report.is_redone = true;
  report.cycles += earlier.cycles;
  report.ideal_cycles = earlier.ideal_cycles;
}

}  // namespace fcl::conv
