// The simplest epilogue: it stores the sums in maps, with or without a bias.
#pragma once

#include "conv/passes.h"

namespace fcl::FCL_TARGET::conv {

class StoreSums final : public Epilogue {
 public:
  StoreSums(const Maps& output, const ChannelValues* bias) : output_(output), bias_(bias) {}

  void operator()(const Sums& sums) const override {
    const Site *const first = sums.sites, *const end = first + sums.site_count;
    for (Index row = sums.rows.begin; row < sums.rows.end; ++row) {
      const float* const from = sums.data + (row - sums.rows.begin) * sums.row_stride;
      float* const to = output_.at(sums.slot, row);
      const Floats bias = bias_ ? load(bias_->at(row)) : Floats{};
      for (const Site* site = first; site < end; ++site) {
        prefetch<Cache::kL1>(address_of(to, (site->position + kPositionsAhead) * kLanes));
        store(to + site->position * kLanes, load(from + site->offset) + bias);
      }
    }
  }

 private:
  const Maps& output_;
  const ChannelValues* const bias_;
};

}  // namespace fcl::FCL_TARGET::conv
