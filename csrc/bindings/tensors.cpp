#include "bindings/tensors.h"

#include <new>

namespace py = pybind11;

namespace fcl {
namespace {

// DLPack's DLPackExchangeAPI, as of its major version 1.
struct ExchangeApi {
  std::uint32_t major_version, minor_version;
  const void* unused[4];
  int (*describe)(void* tensor, Exported* description);
};

// Never released, since they are needed for as long as the module is.
struct Framework {
  py::handle tensor_type, is_negated, copy;
  const ExchangeApi* api;
} framework{};

// False if the strides of the axes from the view's last one on keep them from being merged.
bool find_layout(const Exported& tensor, int rank, Index* sizes, Index* strides) {
  sizes[rank - 1] = strides[rank - 1] = 1;
  bool merges = true;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    const Index size = tensor.shape[axis], stride = tensor.strides[axis];
    if (axis < rank - 1) {
      sizes[axis] = size;
      strides[axis] = stride;
    } else if (size != 1) {
      if (sizes[rank - 1] == 1) strides[rank - 1] = stride;
      Index span;
      merges &=
          !__builtin_mul_overflow(sizes[rank - 1], strides[rank - 1], &span) && span == stride;
      if (__builtin_mul_overflow(sizes[rank - 1], size, &sizes[rank - 1])) throw std::bad_alloc();
    }
  }
  return merges;
}

}  // namespace

void set_framework(py::object tensor_type, py::object is_negated, py::object copy) {
  const py::capsule table = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* api = table.get_pointer<const ExchangeApi>();
  if (api->major_version != 1 || api->describe == nullptr) {
    refuse("torch", "version 1 of DLPack's exchange API", std::to_string(api->major_version));
  }
  framework = {tensor_type.release(), is_negated.release(), copy.release(), api};
}

void refuse(const char* name, const std::string& expected, const std::string& got) {
  throw py::value_error(std::string(name) + ": expected " + expected + ", got " + got);
}

Exported describe(py::handle tensor, const char* name) {
  if (!framework.api || !py::isinstance(tensor, framework.tensor_type)) {
    refuse(name, "a tensor", py::str(py::type::of(tensor)));
  }
  Exported description;
  if (framework.api->describe(tensor.ptr(), &description) != 0) throw py::error_already_set();
  return description;
}

bool is_usable(py::handle tensor, const Exported& description, DataType type) {
  const auto address = reinterpret_cast<std::uintptr_t>(description.data) + description.byte_offset;
  return description.is_on_cpu() && description.holds(type) && description.data != nullptr &&
         address % (type.bits / 8) == 0 && !framework.is_negated(tensor).is(py::handle(Py_True));
}

void* Tensors::open(py::handle tensor, const char* name, DataType type, bool may_copy, int rank,
                    Index* sizes, Index* strides) {
  const Exported description = describe(tensor, name);
  if (description.rank < rank - 1) {
    refuse(name, "at least " + std::to_string(rank - 1) + " axes",
           std::to_string(description.rank));
  }
  if (find_layout(description, rank, sizes, strides) && is_usable(tensor, description, type)) {
    return description.first_element();
  }
  if (!description.is_on_cpu()) refuse(name, "a tensor on the CPU", "one on another device");
  if (description.data == nullptr) refuse(name, "a tensor with memory", "an empty or freed one");
  if (!may_copy) refuse(name, std::string("a plain, aligned tensor of ") + type.name, "another");
  copies_.push_back(framework.copy(tensor, type.name));
  return open(copies_.back(), name, type, false, rank, sizes, strides);
}

}  // namespace fcl
