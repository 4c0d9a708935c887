// Views a DLPack capsule as a NumPy array, several times faster than torch and NumPy do it. A small
// call hands over a dozen tensors, and that would otherwise take longer than its arithmetic.
#include "common/dlpack.h"

#include <pybind11/numpy.h>

#include <cstdint>
#include <string>
#include <vector>

namespace py = pybind11;

namespace fcl {
namespace {

template <class... Candidates>
py::dtype dtype_of_width(const Exported& tensor) {
  py::dtype found;
  ((8 * sizeof(Candidates) == tensor.bits && (found = py::dtype::of<Candidates>())), ...);
  return found;
}

py::dtype dtype_of(const Exported& tensor) {
  using std::int8_t, std::int16_t, std::int32_t, std::int64_t;
  using std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t;
  py::dtype found;
  switch (tensor.type_code) {
    case kInt:
      found = dtype_of_width<int8_t, int16_t, int32_t, int64_t>(tensor);
      break;
    case kUInt:
      found = dtype_of_width<uint8_t, uint16_t, uint32_t, uint64_t>(tensor);
      break;
    case kFloat:
      found = tensor.bits == 16 ? py::dtype("float16") : dtype_of_width<float, double>(tensor);
      break;
    case kBool:
      found = dtype_of_width<bool>(tensor);
      break;
  }
  if (!found || tensor.lanes != 1) {
    throw py::type_error("tensor: expected a real dtype that NumPy has, got DLPack's type " +
                         std::to_string(tensor.type_code) + " of " + std::to_string(tensor.bits) +
                         " bits");
  }
  return found;
}

// The axes after the first `kept_axes` are merged into one, unless that is negative.
py::object as_array(py::handle capsule, int kept_axes) {
  const Exported& tensor = open_capsule(capsule);
  if (!is_on_cpu(tensor)) {
    throw py::value_error("tensor: expected one on the CPU, got DLPack's device type " +
                          std::to_string(tensor.device_type));
  }
  const py::dtype dtype = dtype_of(tensor);
  const py::ssize_t item_bytes = tensor.bits / 8;
  std::vector<py::ssize_t> shape(tensor.shape, tensor.shape + tensor.rank), strides(shape.size());
  py::ssize_t count = 1, merged = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    strides[axis] = item_bytes * (tensor.strides != nullptr ? tensor.strides[axis] : count);
    count *= shape[axis];
    if (axis >= kept_axes) merged = count;
  }
  if (tensor.data == nullptr && count > 0) {
    throw py::value_error("tensor: expected one with memory, got one whose storage was freed");
  }

  // The capsule owns the tensor, and the array owns the capsule.
  const char* data = static_cast<const char*>(tensor.data) + tensor.byte_offset;
  py::array array(dtype, shape, std::move(strides), data, capsule);
  if (reinterpret_cast<std::uintptr_t>(data) % item_bytes != 0) array = array.attr("copy")();
  if (kept_axes < 0 || kept_axes > tensor.rank) return std::move(array);
  shape.resize(kept_axes);
  shape.push_back(merged);
  return array.reshape(std::move(shape));
}

}  // namespace

void bind_dlpack(py::module_ module) { module.def("as_array", as_array); }

}  // namespace fcl
