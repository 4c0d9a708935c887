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

// Fletcher's two sums in each of a few lanes, which the compiler vectorises.
std::uint64_t checksum(const View<const float, 3>& weight, std::uint64_t earlier) {
  constexpr Index kWays = 8;
  constexpr std::uint64_t kMixer = 0x9e3779b97f4a7c15;  // Odd, so multiplying loses nothing.
  const auto [rows, channels, taps] = weight.size;
  const bool has_gaps = !((weight.stride[2] == 1 && weight.stride[1] == taps) ||
                          (weight.stride[1] == 1 && weight.stride[2] == channels));
  for (Index row = 0; weight.data && row < rows; ++row) {
    const float* const values = weight.data + row * weight.stride[0];
    std::uint64_t sums[kWays] = {}, weighted[kWays] = {};
    std::uint32_t bits[kWays];
    Index done = 0;
    for (; !has_gaps && done + kWays <= channels * taps; done += kWays) {
      std::memcpy(bits, values + done, sizeof bits);
      for (Index way = 0; way < kWays; ++way) weighted[way] += sums[way] += bits[way];
    }
    for (; done < channels * taps; ++done) {
      const Index offset =
          has_gaps ? done / taps * weight.stride[1] + done % taps * weight.stride[2] : done;
      std::memcpy(bits, values + offset, sizeof(float));
      earlier = (earlier + bits[0]) * kMixer;
    }
    for (Index way = 0; way < kWays; ++way)
      earlier = ((earlier + sums[way]) * kMixer + weighted[way]) * kMixer;
    earlier ^= earlier >> 32;
  }
  return earlier * kMixer;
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
