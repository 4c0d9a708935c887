// Checked access to dense tensors, which also tells cheaply whether a call needs converting first.
#pragma once

#include <initializer_list>
#include <string>
#include <type_traits>

#include "bindings/dlpack.h"
#include "runtime/view.h"

namespace fcl::tree_crf {

// None has no axes, and a missing axis has size 0.
inline int rank(pybind11::handle tensor) {
  return tensor.is_none() ? 0 : describe(tensor, "tensor").rank;
}
inline Index size_of(pybind11::handle tensor, int axis) {
  return axis < rank(tensor) ? describe(tensor, "tensor").shape[axis] : 0;
}

// Remembers the first array that does not fit, since throwing would take longer than a small call.
class DenseTensors {
 public:
  using Sizes = std::initializer_list<Index>;

  // The array must not be empty. Its shape is `sizes`, less up to `optional_axes` leading ones.
  template <class T>
  T* data(pybind11::handle tensor, const char* name, Sizes sizes, int optional_axes = 0) {
    if (tensor.is_none()) return refuse<T>(name, sizes);
    const Exported array = describe(tensor, name);
    const int axes = array.rank, skipped = int(sizes.size()) - axes;
    bool fits = skipped >= 0 && skipped <= optional_axes &&
                is_usable(tensor, array, kTypeOf<std::remove_const_t<T>>);
    Index stride = 1;
    for (int axis = axes - 1; fits && axis >= 0; --axis) {
      const Index size = sizes.begin()[skipped + axis];
      fits = array.shape[axis] == size && size > 0 &&
             (size == 1 || array.strides[axis] == stride) &&
             !__builtin_mul_overflow(stride, size, &stride);
    }
    return fits ? static_cast<T*>(array.first_element()) : refuse<T>(name, sizes);
  }

  template <class T>
  T* optional_data(pybind11::handle tensor, const char* name, Sizes sizes, int optional_axes = 0) {
    return tensor.is_none() ? nullptr : data<T>(tensor, name, sizes, optional_axes);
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
