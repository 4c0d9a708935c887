#include "conv/op.h"

#include "conv/cost.h"
#include "conv/memo.h"

namespace fcl::conv {
namespace {

struct ConvolutionEstimator final : Estimator {
  ConvolutionEstimator(const Shape& shape, const Demand& demand) : shape(shape), demand(demand) {}

  Request request(const Batching& batching) const {
    Request request = request_for(batching, demand.lanes, 1, demand.cached);
    request.backward = demand.backward;
    request.data_gradient[0] = demand.input_gradient;
    request.weight_gradient[0] = demand.weight_gradient;
    request.epilogue_cycles = costs().store_output;
    request.max_growth = demand.max_growth;
    return request;
  }

  double operator()(const Batching& batching) const override {
    return choose_plan(shape, request(batching)).cycles * batching.groups;
  }

  const Shape& shape;
  const Demand& demand;
};

}  // namespace

Schedule choose_schedule(const Shape& shape, const Demand& demand) {
  return memoised(std::pair(shape, demand), [&] {
    const Index weight_bytes =
        shape.channels * shape.source_channels[0] * shape.geometry.taps * sizeof(float);
    const Workload workload{
        demand.lanes, demand.threads, demand.batch,          shape.geometry.output_pixels,
        weight_bytes, true,           demand.weight_gradient};
    const ConvolutionEstimator estimate(shape, demand);
    const Batching batching = choose_batching(workload, estimate);
    return Schedule{batching, estimate.request(batching), estimate(batching)};
  });
}

}  // namespace fcl::conv
