// Checked access to dense arrays in DLPack capsules. A small CRF takes less time than turning its
// ten tensors into NumPy arrays would.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>
#include <type_traits>

#include "common/dlpack.h"
#include "common/view.h"

namespace fcl::tree_crf {

inline const Exported& open_capsule(pybind11::handle capsule) {
  const void* pointer = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (pointer == nullptr) throw pybind11::error_already_set();
  return *static_cast<const Exported*>(pointer);
}

// None has no axes, and a missing axis has size 0.
inline int rank(pybind11::handle capsule) {
  return capsule.is_none() ? 0 : open_capsule(capsule).rank;
}
inline Index size_of(pybind11::handle capsule, int axis) {
  return axis < rank(capsule) ? open_capsule(capsule).shape[axis] : 0;
}

template <class T>
bool holds(pybind11::handle capsule) {
  constexpr int code = std::is_floating_point_v<T> ? kFloat : std::is_signed_v<T> ? kInt : kBool;
  const Exported& array = open_capsule(capsule);
  return array.type_code == code && array.bits == 8 * sizeof(T) && array.lanes == 1;
}

// The sizes must be positive.
template <class T>
T* data(pybind11::handle capsule, const char* name, std::initializer_list<Index> sizes) {
  const Exported& array = open_capsule(capsule);
  const auto address = reinterpret_cast<std::uintptr_t>(array.data) + array.byte_offset;
  bool fits = holds<T>(capsule) && (array.device_type == kCpu || array.device_type == kPinnedCpu) &&
              array.data != nullptr && address % sizeof(T) == 0 && array.rank == int(sizes.size());
  Index stride = 1;
  for (int axis = array.rank - 1; fits && axis >= 0; --axis) {
    const Index size = sizes.begin()[axis];
    fits = array.shape[axis] == size &&
           (size == 1 || !array.strides || array.strides[axis] == stride) &&
           !__builtin_mul_overflow(stride, size, &stride);
  }
  if (!fits) {
    std::string shape;
    for (const Index size : sizes) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
    throw pybind11::value_error(std::string(name) + ": expected a dense, aligned CPU array of " +
                                std::to_string(sizeof(T)) + "-byte values with shape (" + shape +
                                "), got another");
  }
  return reinterpret_cast<T*>(address);
}

template <class T>
T* optional_data(pybind11::handle capsule, const char* name, std::initializer_list<Index> sizes) {
  return capsule.is_none() ? nullptr : data<T>(capsule, name, sizes);
}

}  // namespace fcl::tree_crf
