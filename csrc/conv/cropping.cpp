#include "conv/cropping.h"

#include <algorithm>

#include "conv/cost.h"

namespace fcl::conv {
namespace {

View<float, 3> allocate_weight(Workspace& workspace, Index rows, Index channels, Index taps) {
  return {allocate<float>(workspace, rows * channels * taps),
          {rows, channels, taps},
          {channels * taps, taps, 1}};
}

}  // namespace

Cropping::Cropping(const Geometry& whole) : whole_(whole), live_(whole) {
  if (whole.padding_mode != PaddingMode::kZeros) return;
  live_.taps = 1;
  for (Axis& axis : live_.axis) {
    const Index short_of_map = axis.padding - (axis.output - 1) * axis.stride;
    const Index first = ceil_div(std::max<Index>(short_of_map, 0), axis.dilation);
    const Index end = std::min(ceil_div(axis.padding + axis.input, axis.dilation), axis.kernel);
    if (first < end) {
      axis.first_tap = first;
      axis.kernel = end - first;
      axis.padding -= first * axis.dilation;
    }
    live_.taps *= axis.kernel;
  }
}

// Calls body(its number among the live taps, its number among all).
template <class Body>
void Cropping::for_each_live_tap(const Body& body) const {
  const auto& [depths, heights, widths] = live_.axis;
  Index live = 0;
  for (Index depth = depths.first_tap; depth < depths.first_tap + depths.kernel; ++depth) {
    for (Index height = heights.first_tap; height < heights.first_tap + heights.kernel; ++height) {
      const Index line = (depth * whole_.axis[1].kernel + height) * whole_.axis[2].kernel;
      for (Index width = 0; width < widths.kernel; ++width)
        body(live++, line + widths.first_tap + width);
    }
  }
}

View<const float, 3> Cropping::crop(const View<const float, 3>& weight,
                                    Workspace& workspace) const {
  if (live_.taps == whole_.taps || !weight.data) return weight;
  const auto [rows, channels, all_taps] = weight.size;
  const View<float, 3> cropped = allocate_weight(workspace, rows, channels, live_.taps);
  for (Index row = 0; row < rows; ++row) {
    for_each_live_tap([&, channels = channels](Index live, Index tap) {
      const float* const from = weight.data + row * weight.stride[0] + tap * weight.stride[2];
      float* const to = cropped.data + row * cropped.stride[0] + live;
      for (Index channel = 0; channel < channels; ++channel)
        to[channel * live_.taps] = from[channel * weight.stride[1]];
    });
  }
  return {cropped.data, {rows, channels, live_.taps}, {cropped.stride[0], live_.taps, 1}};
}

View<float, 3> Cropping::allocate_gradient(const View<float, 3>& whole,
                                           Workspace& workspace) const {
  if (live_.taps == whole_.taps || !whole.data) return whole;
  return allocate_weight(workspace, whole.size[0], whole.size[1], live_.taps);
}

void Cropping::expand(const View<float, 3>& cropped, const View<float, 3>& whole) const {
  for (Index row = 0; cropped.data != whole.data && row < whole.size[0]; ++row) {
    float* const to = whole.data + row * whole.stride[0];
    const float* const from = cropped.data + row * cropped.stride[0];
    std::fill_n(to, whole.size[1] * whole_.taps, 0.0f);
    for_each_live_tap([&](Index live, Index tap) {
      for (Index channel = 0; channel < whole.size[1]; ++channel) {
        to[channel * whole_.taps + tap] = from[channel * live_.taps + live];
      }
    });
  }
}

}  // namespace fcl::conv
