// The parts of DLPack, the format in which torch hands over tensors, that we read.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace fcl {

// DLPack's DLTensor, with which a capsule's contents begin.
struct Exported {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // In elements. Null means row-major.
  std::uint64_t byte_offset;
};

enum DeviceType { kCpu = 1, kPinnedCpu = 3 };
enum TypeCode { kInt = 0, kUInt = 1, kFloat = 2, kBool = 6 };

inline const Exported& open_capsule(pybind11::handle capsule) {
  const void* pointer = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (pointer == nullptr) throw pybind11::error_already_set();
  return *static_cast<const Exported*>(pointer);
}

inline bool is_on_cpu(const Exported& tensor) {
  return tensor.device_type == kCpu || tensor.device_type == kPinnedCpu;
}

}  // namespace fcl
