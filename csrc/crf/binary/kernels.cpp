// The entry points for binary labels, compiled once per instruction set.
#include "crf/binary/max_product.h"
#include "crf/binary/sum_product.h"

namespace fcl::FCL_TARGET::crf {
namespace {

bool forward(const Call<float>& call, const Index* labels, double* totals, float* saved) {
  BinarySumProduct binary(call);
  return binary.forward(labels, totals,
                        saved ? saved : allocate<float>(call.workspace, binary.saved_size()));
}

bool gradients(const Call<float>& call, bool has_labels, const Backward<float>& backward) {
  return BinarySumProduct(call).gradients(has_labels, backward);
}

bool decode(const Call<float>& call, Index* labels) {
  return BinaryMaxProduct(call).decode(labels);
}

}  // namespace

const BinaryKernels kBinaryKernels{forward, gradients, decode};

}  // namespace fcl::FCL_TARGET::crf
