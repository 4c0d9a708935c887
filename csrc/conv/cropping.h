// On a map that is smaller than the kernel, the outer taps see only padding. Leaving them out saves
// their work, and makes their gradient exactly zero where Winograd's algorithm would leave noise.
#pragma once

#include "conv/problem.h"
#include "runtime/workspace.h"

namespace fcl::conv {

class Cropping {
 public:
  explicit Cropping(const Geometry& whole);

  const Geometry& geometry() const { return live_; }

  // Each gives its argument if no tap is left out, or if that is absent.
  View<const float, 3> crop(const View<const float, 3>& weight, Workspace& workspace) const;
  View<float, 3> allocate_gradient(const View<float, 3>& whole, Workspace& workspace) const;

  // Fills `whole` from what allocate_gradient() gave.
  void expand(const View<float, 3>& cropped, const View<float, 3>& whole) const;

 private:
  template <class Body>
  void for_each_live_tap(const Body& body) const;

  Geometry whole_, live_;
};

}  // namespace fcl::conv
