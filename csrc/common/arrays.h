// Checked conversion of NumPy arrays to views, so that no call from Python reaches out of bounds.
#pragma once

#include <pybind11/numpy.h>

#include <string>
#include <type_traits>

#include "common/view.h"

namespace fcl {

constexpr Index kAnySize = -1;

// Views `object`, which must have the given sizes. None gives an absent view.
template <class T, int Rank>
View<T, Rank> optional_view(pybind11::handle object, const char* name, const Index (&sizes)[Rank]) {
  namespace py = pybind11;
  using Scalar = std::remove_const_t<T>;
  View<T, Rank> result{};
  if (object.is_none()) return result;
  const auto fail = [&](const std::string& expected, const std::string& got) {
    return py::value_error(std::string(name) + ": expected " + expected + ", got " + got);
  };
  if (!py::isinstance<py::array_t<Scalar>>(object)) {
    throw fail("an array of " + std::string(py::str(py::dtype::of<Scalar>())),
               py::str(py::getattr(object, "dtype", py::type::of(object))));
  }
  const auto array = py::reinterpret_borrow<py::array>(object);
  if (array.ndim() != Rank) {
    throw fail(std::to_string(Rank) + " dimensions", std::to_string(array.ndim()));
  }
  if (!std::is_const_v<T> && !array.writeable()) throw fail("a writeable array", "a read-only one");
  result.data = static_cast<T*>(const_cast<void*>(array.data()));
  auto address_bits = reinterpret_cast<std::uintptr_t>(result.data);
  for (int axis = 0; axis < Rank; ++axis) {
    if (sizes[axis] != kAnySize && sizes[axis] != array.shape(axis)) {
      throw fail("size " + std::to_string(sizes[axis]) + " on axis " + std::to_string(axis),
                 std::to_string(array.shape(axis)));
    }
    result.size[axis] = array.shape(axis);
    result.stride[axis] = array.strides(axis) / static_cast<Index>(sizeof(T));
    address_bits |= static_cast<std::uintptr_t>(array.strides(axis));
  }
  if (address_bits % sizeof(T) != 0) throw fail("an aligned array", "a misaligned one");
  return result;
}

template <class T, int Rank>
View<T, Rank> view(pybind11::handle object, const char* name, const Index (&sizes)[Rank]) {
  if (object.is_none()) {
    throw pybind11::value_error(std::string(name) + ": expected an array, got None");
  }
  return optional_view<T>(object, name, sizes);
}

// Requires that the axes from `first_axis` on are laid out in row-major order without gaps.
template <class T, int Rank>
View<T, Rank> dense(const View<T, Rank>& array, const char* name, int first_axis = 0) {
  for (const Index size : array.size) {
    if (size == 0) return array;
  }
  Index expected = 1;
  for (int axis = Rank - 1; axis >= first_axis; --axis) {
    if (array.size[axis] > 1 && array.stride[axis] != expected) {
      throw pybind11::value_error(std::string(name) + ": expected stride " +
                                  std::to_string(expected) + " on axis " + std::to_string(axis) +
                                  ", got " + std::to_string(array.stride[axis]));
    }
    expected *= array.size[axis];
  }
  return array;
}

}  // namespace fcl
