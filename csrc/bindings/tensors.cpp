#include "bindings/tensors.h"

#include <new>

#include "runtime/workspace.h"

namespace py = pybind11;

namespace fcl {
namespace {

// Never released, since they are needed for as long as the module is.
struct Framework {
  py::handle tensor_type, is_negated, copy;
  const DLPackExchangeAPI* api;
} framework{};

// False if the strides of the axes from the view's last one on keep them from being merged.
bool find_layout(const DLTensor& tensor, int rank, Index* sizes, Index* strides) {
  sizes[rank - 1] = strides[rank - 1] = 1;
  bool merges = true;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const Index size = tensor.shape[axis], stride = tensor.strides[axis];
    if (axis < rank - 1) {
      sizes[axis] = size;
      strides[axis] = stride;
    } else if (size != 1) {
      if (sizes[rank - 1] == 1) strides[rank - 1] = stride;
      Index span;
      merges &=
          !__builtin_mul_overflow(sizes[rank - 1], strides[rank - 1], &span) && span == stride;
      sizes[rank - 1] = checked_product({sizes[rank - 1], size});
    }
  }
  return merges;
}

bool is_row_major(int rank, const Index* sizes, const Index* strides) {
  Index expected = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (sizes[axis] > 1 && strides[axis] != expected) return false;
    expected = checked_product({expected, sizes[axis]});
  }
  return true;
}

// A fresh result fills its memory, though perhaps with its axes in another order.
void prepare_result(void* data, DataType type, int rank, const Index* sizes, const Index* strides) {
  Index count = 1, extent = 1;
  for (int axis = 0; axis < rank; ++axis) {
    count = checked_product({count, sizes[axis]});
    extent += (sizes[axis] - 1) * strides[axis];
  }
  if (count == extent) advise_huge_pages(data, count * (type.bits / 8));
}

}  // namespace

void set_framework(py::object tensor_type, py::object is_negated, py::object copy) {
  const py::capsule table = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* api = table.get_pointer<const DLPackExchangeAPI>();
  const auto version = api->header.version.major;
  if (version != DLPACK_MAJOR_VERSION || api->dltensor_from_py_object_no_sync == nullptr) {
    refuse("torch", "version 1 of DLPack's exchange API", std::to_string(version));
  }
  framework = {tensor_type.release(), is_negated.release(), copy.release(), api};
}

void refuse(const char* name, const std::string& expected, const std::string& got) {
  throw py::value_error(std::string(name) + ": expected " + expected + ", got " + got);
}

Index at_least(Index least, Index value, const char* name) {
  if (value < least) refuse(name, "at least " + std::to_string(least), std::to_string(value));
  return value;
}

Index checked_product(std::initializer_list<Index> sizes) {
  Index total = 1;
  for (const Index size : sizes) {
    if (__builtin_mul_overflow(total, size, &total)) throw std::bad_alloc();
  }
  return total;
}

DLTensor describe(py::handle tensor, const char* name) {
  if (!framework.api || !py::isinstance(tensor, framework.tensor_type)) {
    refuse(name, "a tensor", py::str(py::type::of(tensor)));
  }
  DLTensor description;
  if (framework.api->dltensor_from_py_object_no_sync(tensor.ptr(), &description) != 0) {
    throw py::error_already_set();
  }
  return description;
}

int rank_of(py::handle tensor, const char* name) {
  return tensor.is_none() ? 0 : describe(tensor, name).ndim;
}

Index size_of(py::handle tensor, int axis, const char* name) {
  if (tensor.is_none()) return 0;
  const DLTensor description = describe(tensor, name);
  return axis < description.ndim ? description.shape[axis] : 0;
}

bool holds(const DLTensor& tensor, DataType type) {
  return tensor.dtype.code == type.code && tensor.dtype.bits == type.bits &&
         tensor.dtype.lanes == 1;
}

py::handle Tensors::required(py::handle tensor, const char* name) {
  if (tensor.is_none()) refuse(name, "a tensor", "None");
  return tensor;
}

void* Tensors::open(const Request& request, py::handle tensor, bool is_copy) {
  const auto& [name, type, read_only, dense, rank, expected_sizes, sizes, strides] = request;
  const DLTensor description = describe(tensor, name);
  if (description.ndim < rank - 1) {
    refuse(name, "at least " + std::to_string(rank - 1) + " axes",
           std::to_string(description.ndim));
  }
  const bool merges = find_layout(description, rank, sizes, strides);
  for (int axis = 0; axis < rank; ++axis) {
    if (expected_sizes[axis] == kAnySize || expected_sizes[axis] == sizes[axis]) continue;
    refuse(name,
           "size " + std::to_string(expected_sizes[axis]) + " on axis " + std::to_string(axis),
           std::to_string(sizes[axis]));
  }
  const DLDeviceType device = description.device.device_type;
  if (device != kDLCPU && device != kDLCUDAHost) {
    refuse(name, "a tensor on the CPU", "one on another device");
  }
  if (description.data == nullptr) refuse(name, "a tensor with memory", "an empty or freed one");

  void* const data = static_cast<char*>(description.data) + description.byte_offset;
  if (merges && (!dense || is_row_major(rank, sizes, strides)) && holds(description, type) &&
      reinterpret_cast<std::uintptr_t>(data) % (type.bits / 8) == 0 &&
      !framework.is_negated(tensor).is(py::handle(Py_True))) {
    if (!read_only) prepare_result(data, type, rank, sizes, strides);
    return data;
  }
  if (!read_only || is_copy) {
    refuse(name, std::string(dense ? "a dense" : "a plain") + ", aligned tensor of " + type.name,
           "another");
  }
  copies_.push_back(framework.copy(tensor, type.name));
  return open(request, copies_.back(), true);
}

void* Tensors::open_dense(py::handle tensor, const char* name, DataType type, bool read_only,
                          Sizes sizes, int optional_axes) {
  constexpr int kMostAxes = 8;
  const int most = int(sizes.size()), rank = rank_of(tensor, name);
  if (rank > most || rank < most - optional_axes || rank > kMostAxes) {
    refuse(name, std::to_string(most) + " axes", std::to_string(rank));
  }
  const Index one_value = 1;  // A tensor without axes is read as one of size 1.
  Index found_sizes[kMostAxes], strides[kMostAxes];
  return open({name, type, read_only, true, rank ? rank : 1, rank ? sizes.end() - rank : &one_value,
               found_sizes, strides},
              tensor);
}

}  // namespace fcl
