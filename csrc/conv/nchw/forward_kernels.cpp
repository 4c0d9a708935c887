// The forward pass with pixels in the lanes: one GEMM for each panel of pixels.
#include "conv/nchw/im2col.h"
#include "conv/nchw/weights.h"

namespace fcl::FCL_TARGET::conv::nchw {
namespace {

class Forward final : public ForwardPass {
 public:
  Forward(const Problem& problem, const Request& request, Memory memory)
      : shape_(problem.shape),
        plan_(report.plan = choose_plan(shape_, request)),
        rows_(shape_.channels * shape_.parts),
        positions_(count_positions(request.layout, shape_.geometry.output_pixels)),
        weights_(problem, false, memory.weights),
        im2col_(shape_.geometry, request.layout, false, plan_.threads, memory.workspace),
        sums_(allocate<float>(memory.workspace, plan_.threads * rows_ * kPanelFloats)) {}

  void run(Slots slots, const Sources& sources, const Tolerance&,
           const Epilogue& epilogue) override {
    const Index shares = count_shares(plan_.threads);
    parallel_for(shares, plan_.threads, [&](Index share, Index worker) {
      float* const sums = sums_ + worker * rows_ * kPanelFloats;
      for_each_panel(slots, positions_, share, shares, [&](Index slot, Index panel, Index vectors) {
        multiply(sources, slot, panel, vectors, sums, worker);
        Site sites[kPanelVectors];
        for (Index vector = 0; vector < vectors; ++vector)
          sites[vector] = {panel * kPanelVectors + vector, vector * kLanes};
        epilogue({slot, {0, rows_}, sites, vectors, sums, kPanelFloats});
      });
    });
  }

 private:
  void multiply(const Sources& sources, Index slot, Index panel, Index vectors, float* sums,
                Index worker) const {
    im2col_.begin(panel, worker);
    const float* left = weights_.data;
    bool has_sums = false;
    for (int source = 0; source < kSources; ++source) {
      const Index depth = shape_.source_channels[source] * shape_.geometry.taps;
      for_each_chunk(sources.maps[source] ? depth : 0, [&](Range chunk) {
        gemm({left + chunk.begin, weights_.stride,
              im2col_.fill(*sources.maps[source], slot, panel, chunk, worker), kPanelFloats, sums,
              rows_, chunk.size(), vectors, has_sums});
        has_sums = true;
      });
      left += depth;
    }
    if (!has_sums) __builtin_memset(sums, 0, rows_ * kPanelFloats * sizeof(float));
  }

  const Shape shape_;
  const Plan& plan_;
  const Index rows_, positions_;
  const WeightMatrix weights_;
  const Im2col im2col_;
  float* const sums_;  // (workers, rows, one panel)
};

}  // namespace

ForwardPass* make_forward(const Problem& problem, const Request& request, Memory memory) {
  return make<Forward>(memory.workspace, problem, request, memory);
}

}  // namespace fcl::FCL_TARGET::conv::nchw
