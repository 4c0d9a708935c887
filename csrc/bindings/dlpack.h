// The parts of DLPack, through which torch describes its tensors, that we read.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace fcl {

struct DataType {
  std::uint8_t code, bits;
  const char* name;  // Torch's.
};

template <class T>
constexpr DataType kTypeOf = T::kIsNotSupported;
template <>
inline constexpr DataType kTypeOf<float>{2, 32, "float32"};
template <>
inline constexpr DataType kTypeOf<double>{2, 64, "float64"};
template <>
inline constexpr DataType kTypeOf<std::uint16_t>{4, 16, "bfloat16"};
template <>
inline constexpr DataType kTypeOf<std::int64_t>{0, 64, "int64"};
template <>
inline constexpr DataType kTypeOf<std::uint8_t>{6, 8, "bool"};

// DLPack's DLTensor. Its pointers last only while the tensor stays as it is.
struct Exported {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // In elements.
  std::uint64_t byte_offset;

  bool is_on_cpu() const {
    constexpr int cpu = 1, pinned_cpu = 3;
    return device_type == cpu || device_type == pinned_cpu;
  }
  bool holds(DataType type) const {
    return type_code == type.code && bits == type.bits && lanes == 1;
  }
  void* first_element() const { return static_cast<char*>(data) + byte_offset; }
};

// copy(tensor, dtype's name) must give a dense copy. DLPack cannot show a lazy negation, which is
// why is_negated(tensor) is asked.
void set_framework(pybind11::object tensor_type, pybind11::object is_negated,
                   pybind11::object copy);

Exported describe(pybind11::handle tensor, const char* name);

// Whether the tensor's values lie, as this type and aligned, in the CPU's memory.
bool is_usable(pybind11::handle tensor, const Exported& description, DataType type);

}  // namespace fcl
