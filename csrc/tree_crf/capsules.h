// Checked access to dense arrays in DLPack capsules. A small CRF takes less time than turning its
// ten tensors into NumPy arrays would.
#pragma once

#include <initializer_list>
#include <string>
#include <type_traits>

#include "common/dlpack.h"
#include "common/view.h"

namespace fcl::tree_crf {

// None has no axes, and a missing axis has size 0.
inline int rank(pybind11::handle capsule) {
  return capsule.is_none() ? 0 : open_capsule(capsule).rank;
}
inline Index size_of(pybind11::handle capsule, int axis) {
  return axis < rank(capsule) ? open_capsule(capsule).shape[axis] : 0;
}

template <class T>
bool holds(pybind11::handle capsule) {
  if (capsule.is_none()) return false;
  constexpr int code = std::is_floating_point_v<T> ? kFloat : std::is_signed_v<T> ? kInt : kBool;
  const Exported& array = open_capsule(capsule);
  return array.type_code == code && array.bits == 8 * sizeof(T) && array.lanes == 1;
}

// Remembers the first array that does not fit, since throwing would take longer than a small call.
class Capsules {
 public:
  using Sizes = std::initializer_list<Index>;

  // The array must not be empty. Its shape is `sizes`, less up to `optional_axes` leading ones.
  template <class T>
  T* data(pybind11::handle capsule, const char* name, Sizes sizes, int optional_axes = 0) {
    const int axes = rank(capsule), skipped = int(sizes.size()) - axes;
    if (!holds<T>(capsule) || skipped < 0 || skipped > optional_axes) return refuse<T>(name, sizes);
    const Exported& array = open_capsule(capsule);
    const auto address = reinterpret_cast<std::uintptr_t>(array.data) + array.byte_offset;
    bool fits = is_on_cpu(array) && array.data != nullptr && address % sizeof(T) == 0;
    Index stride = 1;
    for (int axis = axes - 1; fits && axis >= 0; --axis) {
      const Index size = sizes.begin()[skipped + axis];
      fits = array.shape[axis] == size && size > 0 &&
             (size == 1 || !array.strides || array.strides[axis] == stride) &&
             !__builtin_mul_overflow(stride, size, &stride);
    }
    return fits ? reinterpret_cast<T*>(address) : refuse<T>(name, sizes);
  }

  template <class T>
  T* optional_data(pybind11::handle capsule, const char* name, Sizes sizes, int optional_axes = 0) {
    return capsule.is_none() ? nullptr : data<T>(capsule, name, sizes, optional_axes);
  }

  bool all_fit() const { return fault_.empty(); }

  void check() const {
    if (!all_fit()) throw pybind11::value_error(fault_);
  }

 private:
  template <class T>
  T* refuse(const char* name, Sizes sizes) {
    if (!all_fit()) return nullptr;
    std::string shape;
    for (const Index size : sizes) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
    fault_ = std::string(name) + ": expected a dense, aligned CPU array of " +
             std::to_string(sizeof(T)) + "-byte values with shape (" + shape + "), got another";
    return nullptr;
  }

  std::string fault_;
};

}  // namespace fcl::tree_crf
