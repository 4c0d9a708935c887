// What a pass did, for explain() and for the warning about slow values.
#pragma once

#include "conv/plan.h"

namespace fcl::conv {

// What made a tile fall back to the direct algorithm: either source, or the output's gradient.
constexpr int kGradientCause = kSources, kCauses = kSources + 1;

struct Report {
  Plan plan;              // The last one.
  double largest_growth;  // Of all that ran.
  double cycles;          // By the cost model.
  double ideal_cycles;    // What they would have been on ordinary values.
  Index tiles, fallbacks[kCauses];
  bool limits[kCauses];  // Whether it made so many fall back that a safer plan was looked for.
  bool is_redone;        // On a safer plan, since its terms cancelled.
  // For each source, the expected square of the rounding error in its weight gradient.
  double gradient_noise[kSources];
};

// Adds the counts. It keeps the plan of `total`, unless that has not run.
void add_to(Report& total, const Report& more);

// Counts the time of an earlier attempt at the same pass, if that has run.
void count_redone(Report& report, const Report& earlier);

}  // namespace fcl::conv
