#include "conv/weight_cache.h"

#include <algorithm>
#include <cstring>
#include <mutex>

namespace fcl::conv {

struct WeightCache::Entry {
  PackingKey key;
  PackedWeights weights;
  Entry* older;
};

WeightCache::WeightCache(Workspace& memory)
    : norms{{-1, -1}, {-1, -1}}, memory_(memory), newest_(nullptr), lock_{} {}

PackedWeights& WeightCache::find(const PackingKey& key, Index floats) {
  const std::lock_guard guard(lock_);
  for (Entry* entry = newest_; entry; entry = entry->older) {
    if (!std::memcmp(&entry->key, &key, sizeof key)) return entry->weights;
  }
  Entry* const entry = allocate<Entry>(memory_, 1);
  *entry = {key, {allocate<float>(memory_, floats), 0, 0}, newest_};
  newest_ = entry;
  return entry->weights;
}

PackingKey packing_key(const Problem& problem, Index lanes, bool backward) {
  const Shape& shape = problem.shape;
  PackingKey key{};
  std::copy_n(shape.source_channels, kSources, key.source_channels);
  std::copy_n(problem.first_row, shape.parts, key.first_row);
  for (int axis = 0; axis < kAxes; ++axis) {
    key.kernel[axis] = shape.geometry.axis[axis].kernel;
    key.first_tap[axis] = shape.geometry.axis[axis].first_tap;
  }
  key.channels = shape.channels;
  key.parts = shape.parts;
  key.lanes = lanes;
  key.backward = backward;
  return key;
}

}  // namespace fcl::conv
