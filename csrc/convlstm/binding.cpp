#include "common/arrays.h"

namespace fcl {

void bind_convlstm(pybind11::module_) {}

}  // namespace fcl
