// Checked access to Python's tensors through DLPack, so that no call reaches out of bounds.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include <atomic>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "runtime/view.h"

// A field of a named tuple. Making its name anew would cost as much as reading the tensor.
#define FCL_ATTR(tuple, name)                    \
  (tuple).attr([] {                              \
    static std::atomic<PyObject*> kept{nullptr}; \
    return fcl::interned(name, kept);            \
  }())

namespace fcl {

// Makes the string on first use, with no lock. In free-threaded Python, a thread that waits for a
// static's initialiser would block the garbage collector, which could block that initialiser.
inline pybind11::handle interned(const char* text, std::atomic<PyObject*>& kept) {
  if (kept == nullptr) kept = PyUnicode_InternFromString(text);
  if (kept == nullptr) throw pybind11::error_already_set();
  return kept.load();
}

struct DataType {
  std::uint8_t code, bits;
  const char* name;  // Torch's.
};

template <class T>
constexpr DataType kTypeOf = T::kIsNotSupported;
template <>
inline constexpr DataType kTypeOf<float>{kDLFloat, 32, "float32"};
template <>
inline constexpr DataType kTypeOf<double>{kDLFloat, 64, "float64"};
template <>
inline constexpr DataType kTypeOf<std::uint16_t>{kDLBfloat, 16, "bfloat16"};
template <>
inline constexpr DataType kTypeOf<std::int64_t>{kDLInt, 64, "int64"};
template <>
inline constexpr DataType kTypeOf<std::uint8_t>{kDLBool, 8, "bool"};

// copy(tensor, dtype's name) must give a dense copy. DLPack cannot show a lazy negation, which is
// why is_negated(tensor) is asked.
void set_framework(pybind11::object tensor_type, pybind11::object is_negated,
                   pybind11::object copy);

// Raises a ValueError.
[[noreturn]] void refuse(const char* name, const std::string& expected, const std::string& got);
Index at_least(Index least, Index value, const char* name);

// Expanded tensors can claim any size, so this throws std::bad_alloc on overflow.
Index checked_product(std::initializer_list<Index> sizes);

// Its pointers last only while the tensor stays as it is.
DLTensor describe(pybind11::handle tensor, const char* name);

// None has no axes, and a missing axis has size 0.
int rank_of(pybind11::handle tensor, const char* name);
Index size_of(pybind11::handle tensor, int axis, const char* name);

bool holds(const DLTensor& tensor, DataType type);

constexpr Index kAnySize = -1;

// Reads the tensors of one call. A tensor of const T is copied if its dtype or layout requires, and
// the copy lives as long as this object. Any other is about to be filled, and must fit as it is.
class Tensors {
 public:
  using Sizes = std::initializer_list<Index>;

  // The view's last axis stands for all the remaining axes of its tensor. None gives an absent
  // view.
  template <class T, int Rank>
  View<T, Rank> optional_view(pybind11::handle tensor, const char* name,
                              const Index (&sizes)[Rank]) {
    View<T, Rank> view{};
    if (tensor.is_none()) return view;
    view.data = static_cast<T*>(
        open({name, type_of<T>(), std::is_const_v<T>, false, Rank, sizes, view.size, view.stride},
             tensor));
    return view;
  }

  template <class T, int Rank>
  View<T, Rank> view(pybind11::handle tensor, const char* name, const Index (&sizes)[Rank]) {
    return optional_view<T>(required(tensor, name), name, sizes);
  }

  // A row-major array whose shape is `sizes`, less up to `optional_axes` leading ones.
  template <class T>
  T* optional_dense(pybind11::handle tensor, const char* name, Sizes sizes, int optional_axes = 0) {
    if (tensor.is_none()) return nullptr;
    return static_cast<T*>(
        open_dense(tensor, name, type_of<T>(), std::is_const_v<T>, sizes, optional_axes));
  }

  template <class T>
  T* dense(pybind11::handle tensor, const char* name, Sizes sizes, int optional_axes = 0) {
    return optional_dense<T>(required(tensor, name), name, sizes, optional_axes);
  }

 private:
  struct Request {
    const char* name;
    DataType type;
    bool read_only, dense;
    int rank;
    const Index* expected_sizes;
    Index *sizes, *strides;  // Written.
  };

  template <class T>
  static constexpr DataType type_of() {
    return kTypeOf<std::remove_const_t<T>>;
  }
  static pybind11::handle required(pybind11::handle tensor, const char* name);
  void* open(const Request& request, pybind11::handle tensor, bool is_copy = false);
  void* open_dense(pybind11::handle tensor, const char* name, DataType type, bool read_only,
                   Sizes sizes, int optional_axes);

  std::vector<pybind11::object> copies_;
};

}  // namespace fcl
