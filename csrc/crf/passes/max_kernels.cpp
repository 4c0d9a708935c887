// The general kernels that maximise over labellings.
#include "crf/passes/backtrack.h"
#include "crf/passes/jobs.h"
#include "crf/passes/max_product.h"

namespace fcl::FCL_TARGET::crf {
namespace {

// Calls then(block, job, its plane of beliefs) after the upward pass over each block.
template <class Layout, class T, class Then>
bool maximise(const Call<T>& call, double* totals, const Then& then) {
  auto* upward = make_jobs<MaxProductPass<Layout>>(call);
  const Plane<T> beliefs(call);
  return for_each_block(call, [&](const Block& block, Index job) {
    run_upward(call, block, upward, job, totals, beliefs.of(block, job));
    then(block, job, beliefs.of(block, job));
  });
}

template <class T>
bool decode(const Call<T>& call, double* totals, Index* labels) {
  return with_layout(call, [&](auto tag) {
    using Layout = typename decltype(tag)::Type;
    auto* backtrack = make_jobs<Backtrack<Layout>>(call, labels);
    return maximise<Layout>(call, totals, [&](const Block& block, Index job, T* plane) {
      const Structure& structure = call.structure;
      if (structure.own_trees && structure.mask) unlabel(labels, block.samples, structure.nodes);
      run_pass(call.plan, block, backtrack, job, plane);
    });
  });
}

template <class T>
bool beliefs(const Call<T>& call, double* totals, T* result) {
  return with_layout(call, [&](auto tag) {
    using Layout = typename decltype(tag)::Type;
    const Layout layout(call, false);
    const Index row_size = call.plan.row_size;
    return maximise<Layout>(call, totals, [&](const Block& block, Index, const T* plane) {
      for (Cursor<Direction::kUp> cursor(block, row_size); !cursor.is_done(); cursor.advance()) {
        const Edge edge = cursor.edge();
        layout.write(result, edge, row_size,
                     [&](Index at) FCL_LAMBDA { return load(plane + edge.place + at); });
      }
      layout.end_writing(block, result, plane);
    });
  });
}

}  // namespace

const ByType<MaxKernels> kMaxKernels{{decode, beliefs}, {decode, beliefs}};

}  // namespace fcl::FCL_TARGET::crf
