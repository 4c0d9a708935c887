// Adapts tensors.h for dense_tensors.h.
#pragma once

#include "bindings/tensors.h"

namespace fcl::tree_crf {

struct Exported : DLTensor {
  int rank;
  bool holds(DataType type) const { return fcl::holds(*this, type); }
  void* first_element() const { return static_cast<char*>(data) + byte_offset; }
};

inline Exported describe(pybind11::handle tensor, const char* name) {
  const DLTensor description = fcl::describe(tensor, name);
  return {description, description.ndim};
}

inline bool is_usable(pybind11::handle tensor, const Exported& array, DataType type) {
  return array.device.device_type == kDLCPU && array.holds(type) && array.data &&
         reinterpret_cast<std::uintptr_t>(array.first_element()) % (type.bits / 8) == 0 &&
         !tensor.attr("is_neg")().cast<bool>();
}

}  // namespace fcl::tree_crf
