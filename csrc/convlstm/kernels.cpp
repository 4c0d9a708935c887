// Compiled once for each instruction set.
#include "convlstm/kernels.h"

#include "convlstm/backward.h"
#include "convlstm/forward.h"
#include "convlstm/gate_passes.h"

namespace fcl::FCL_TARGET {

extern const ConvLstmKernels convlstm_kernels;
const ConvLstmKernels convlstm_kernels = {
    kLanes, forward, backward, {forward_gates, backward_gates}, {forward_gates, backward_gates}};

}  // namespace fcl::FCL_TARGET
