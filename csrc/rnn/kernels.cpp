// Compiled once for each instruction set.
#include "rnn/kernels.h"

#include "rnn/backward.h"
#include "rnn/forward.h"
#include "rnn/gate_passes.h"
#include "rnn/narrow/backward.h"
#include "rnn/narrow/forward.h"

namespace fcl::FCL_TARGET {
namespace {

// Starts on the fastest plan, and starts again on a safer one if the values prove too large for it.
Outcome forward(const Layer& layer, const Results& results, Index threads) {
  ExposureMeter meter(layer);
  PlanRequest request{kLanes, threads, 0, false, false, false};
  for (;;) {
    const Schedule schedule = choose_schedule(layer, request);
    if (prefers_narrow(layer, request, schedule)) break;
    meter.weigh(threads);
    if (run_schedule(layer, schedule, meter, results)) return {schedule, meter.exposure()};
    request.exposure = 1.5 * meter.exposure();  // Later frames may be somewhat larger still.
  }
  Workspace workspace;
  narrow::Forward(layer, results, narrow_threads(layer, kLanes, threads), workspace).run();
  return {{}, kRanNarrow};
}

void backward(const Layer& layer, const ResultGradients& incoming, const Gradients& gradients,
              double exposure, Index threads) {
  Workspace workspace;
  if (exposure == kRanNarrow) {
    narrow::Backward(layer, incoming, gradients, narrow_threads(layer, kLanes, threads), workspace)
        .run();
    return;
  }
  const bool weight_gradient = gradients.weight_hh.data || gradients.weight_ih.data;
  const Plan plan = choose_plan(
      layer, {kLanes, threads, exposure, true, gradients.input.data != nullptr, weight_gradient});
  Backward(layer, plan, incoming, gradients, workspace).run();
}

}  // namespace

extern const ConvLstmKernels convlstm_kernels;
const ConvLstmKernels convlstm_kernels = {
    forward, backward, {forward_gates, backward_gates}, {forward_gates, backward_gates}};

}  // namespace fcl::FCL_TARGET
