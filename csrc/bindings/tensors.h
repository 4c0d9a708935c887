// Checked views of Python's tensors, so that no call from Python reaches out of bounds.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "bindings/dlpack.h"
#include "runtime/view.h"

namespace fcl {

constexpr Index kAnySize = -1;

[[noreturn]] void refuse(const char* name, const std::string& expected, const std::string& got);

// Views the tensors of one call. One that is only read is copied if its dtype or layout requires.
// A view's last axis stands for all the remaining axes of its tensor.
class Tensors {
 public:
  // None gives an absent view.
  template <class T, int Rank>
  View<T, Rank> optional_view(pybind11::handle tensor, const char* name,
                              const Index (&sizes)[Rank]) {
    View<T, Rank> result{};
    if (tensor.is_none()) return result;
    result.data = static_cast<T*>(open(tensor, name, kTypeOf<std::remove_const_t<T>>,
                                       std::is_const_v<T>, Rank, result.size, result.stride));
    for (int axis = 0; axis < Rank; ++axis) {
      if (sizes[axis] == kAnySize || sizes[axis] == result.size[axis]) continue;
      refuse(name, "size " + std::to_string(sizes[axis]) + " on axis " + std::to_string(axis),
             std::to_string(result.size[axis]));
    }
    return result;
  }

  template <class T, int Rank>
  View<T, Rank> view(pybind11::handle tensor, const char* name, const Index (&sizes)[Rank]) {
    if (tensor.is_none()) refuse(name, "a tensor", "None");
    return optional_view<T>(tensor, name, sizes);
  }

 private:
  void* open(pybind11::handle tensor, const char* name, DataType type, bool may_copy, int rank,
             Index* sizes, Index* strides);

  std::vector<pybind11::object> copies_;
};

// Requires that the axes are laid out in row-major order without gaps.
template <class T, int Rank>
View<T, Rank> dense(const View<T, Rank>& array, const char* name) {
  for (const Index size : array.size) {
    if (size == 0) return array;
  }
  Index expected = 1;
  for (int axis = Rank - 1; axis >= 0; --axis) {
    if (array.size[axis] > 1 && array.stride[axis] != expected) {
      refuse(name, "stride " + std::to_string(expected) + " on axis " + std::to_string(axis),
             std::to_string(array.stride[axis]));
    }
    expected *= array.size[axis];
  }
  return array;
}

}  // namespace fcl
