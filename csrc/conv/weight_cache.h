// Packed weights, shared by the threads of one call, or by many calls whose weights are the same.
#pragma once

#include "conv/problem.h"
#include "runtime/workspace.h"

namespace fcl::conv {

// All that decides the order and the values of packed weights.
struct PackingKey {
  Index source_channels[kSources], channels, parts, first_row[kMaxParts];
  Index kernel[kAxes], first_tap[kAxes];
  Index lanes, pixels_in_lanes, backward;
  Index algorithm[kAxes], kc_blocks, first_column, columns, panel_vectors;
};

struct PackedWeights {
  float* data;
  Index claimed, finished;  // Items of work, which any thread that needs the weights may take on.
};

// The L2 norms of a weight array's rows. They are infinite if it holds a NaN.
struct RowNorms {
  float largest, typical;
};

class WeightCache {
 public:
  // It lives as long as `memory`.
  explicit WeightCache(Workspace& memory);

  // Thread-safe. New weights are unset, with no item claimed.
  PackedWeights& find(const PackingKey& key, Index floats);

  // Of each source. They are negative until someone measures them.
  RowNorms norms[kSources];

 private:
  struct Entry;
  Workspace& memory_;
  Entry* newest_;
  SpinLock lock_;
};

PackingKey packing_key(const Problem& problem, Index lanes, bool backward);

}  // namespace fcl::conv
