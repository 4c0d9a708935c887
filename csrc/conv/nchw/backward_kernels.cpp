// The backward pass with pixels in the lanes. For each panel of input pixels it gathers the
// output's gradient at every tap, which serves both the data's gradient and the weights'.
#include "conv/nchw/im2col.h"
#include "conv/nchw/weights.h"
#include "simd/transpose.h"

namespace fcl::FCL_TARGET::conv::nchw {
namespace {

class Backward final : public BackwardPass {
 public:
  Backward(const Problem& problem, const Request& request, const WeightGradients& gradients,
           Memory memory)
      : problem_(problem),
        shape_(problem_.shape),
        gradients_(gradients),
        plan_(report.plan = choose_plan(shape_, request)),
        channels_(shape_.source_channels[0] + shape_.source_channels[1]),
        depth_(shape_.channels * shape_.parts * shape_.geometry.taps),
        positions_(count_positions(request.layout, shape_.geometry.input_pixels)),
        sum_count_(gradients.weight[0].data || gradients.weight[1].data
                       ? round_up(depth_, kPanelFloats) * channels_
                       : 0),
        weights_(problem, true, memory.weights),
        im2col_(shape_.geometry, request.layout, true, plan_.threads, memory.workspace),
        shares_(allocate<Share>(memory.workspace, plan_.threads)) {
    Workspace& workspace = memory.workspace;
    for (Index share = 0; share < plan_.threads; ++share) {
      shares_[share] = {allocate<float>(workspace, channels_ * kPanelFloats),
                        allocate<float>(workspace, channels_ * kPanelFloats),
                        allocate<float>(workspace, kPanelFloats * kPanelFloats),
                        allocate<float>(workspace, sum_count_),
                        allocate<double>(workspace, sum_count_),
                        0};
      __builtin_memset(shares_[share].recent, 0, sum_count_ * sizeof(float));
    }
  }

  void run(Slots slots, const Maps& grad_output, const Sources& all_sources,
           const Sources& grad_sources) override {
    const Sources sources = gradients_.needed_of(all_sources);
    // Each share has its own sums, so results do not depend on which thread runs it.
    parallel_for(plan_.threads, plan_.threads, [&](Index share, Index) {
      for_each_panel(slots, positions_, share, plan_.threads,
                     [&](Index slot, Index panel, Index vectors) {
                       run_panel({slot, panel, vectors}, grad_output, sources, grad_sources, share);
                     });
    });
  }

  void finish() override {
    float* const results = shares_[0].recent;
    for (Index number = 0; number < plan_.threads; ++number) {
      const Share& share = shares_[number];
      for (Index index = 0; number > 0 && index < sum_count_; ++index)
        results[index] += share.recent[index];
      for (Index index = 0; share.panels >= kRecentPanels && index < sum_count_; ++index)
        results[index] += share.totals[index];
    }
    const Index taps = shape_.geometry.taps;
    for_each_filter(
        problem_, gradients_.weight, [&](Index row, Index channel, float* filter, Index) {
          for (Index tap = 0; tap < taps; ++tap) {
            const Index entry = row * taps + tap, column = entry % kPanelFloats;
            filter[tap] = results[(entry - column) * channels_ + channel * kPanelFloats + column];
          }
        });
  }

 private:
  // Sums move from floats to doubles this often, which bounds their rounding error on large maps.
  static constexpr Index kRecentPanels = 256;

  struct Panel {
    Index slot, number, vectors;
  };

  struct alignas(64) Share {
    float *inputs, *grad_inputs;  // One panel of each channel.
    float* transposed;            // One panel of the im2col's rows, with its pixels as the rows.
    float* recent;                // (panels of the depth, channels, one panel)
    double* totals;               // Unset until the first recent sums move there.
    Index panels;
  };

  Range channels_of(const Sources& sources) const {
    const Index middle = shape_.source_channels[0];
    return {sources.maps[0] ? 0 : middle, sources.maps[1] ? channels_ : middle};
  }

  // Calls body(vector in the maps, offset in a panel of each channel).
  template <class Body>
  FCL_INLINE void for_each_vector(const Sources& sources, const Panel& panel,
                                  const Body& body) const {
    for (int source = 0; source < kSources; ++source) {
      const Maps* const maps = sources.maps[source];
      const Index first = source ? shape_.source_channels[0] : 0;
      for (Index channel = 0; maps && channel < maps->channels; ++channel) {
        float* const row = maps->at(panel.slot, channel, panel.number * kPanelVectors);
        prefetch<Cache::kL2, kPanelLines>(address_of(row, 2 * kPanelFloats));
        for (Index vector = 0; vector < panel.vectors; ++vector) {
          body(row + vector * kLanes, (first + channel) * kPanelFloats + vector * kLanes);
        }
      }
    }
  }

  void run_panel(const Panel& panel, const Maps& grad_output, const Sources& sources,
                 const Sources& grad_sources, Index number) const {
    Share& share = shares_[number];
    const Range of_data = channels_of(grad_sources), of_weights = channels_of(sources);
    for_each_vector(sources, panel,
                    [to = share.inputs](const float* vector, Index offset)
                        FCL_LAMBDA { store(to + offset, load(vector)); });
    im2col_.clear_unread(panel.number, share.inputs + of_weights.begin * kPanelFloats,
                         of_weights.size());
    im2col_.begin(panel.number, number);
    for_each_chunk(of_data.size() + of_weights.size() ? depth_ : 0, [&](Range chunk) {
      const float* const rows = im2col_.fill(grad_output, panel.slot, panel.number, chunk, number);
      if (of_data.size() > 0) {
        gemm({weights_.data + of_data.begin * weights_.stride + chunk.begin, weights_.stride, rows,
              kPanelFloats, share.grad_inputs + of_data.begin * kPanelFloats, of_data.size(),
              chunk.size(), panel.vectors, chunk.begin > 0});
      }
      if (of_weights.size() > 0)
        add_to_weights(share, of_weights, rows, chunk, panel.vectors * kLanes);
    });
    for_each_vector(grad_sources, panel,
                    [from = share.grad_inputs](float* vector, Index offset)
                        FCL_LAMBDA { store(vector, load(vector) + load(from + offset)); });
    if (++share.panels % kRecentPanels != 0) return;
    for (Index index = 0; index < sum_count_; ++index) {
      share.totals[index] =
          (share.panels > kRecentPanels ? share.totals[index] : 0) + share.recent[index];
      share.recent[index] = 0;
    }
  }

  void add_to_weights(const Share& share, Range channels, const float* rows, Range chunk,
                      Index pixels) const {
    for (Index first = chunk.begin; first < chunk.end; first += kPanelFloats) {
      const Index count = min(chunk.end - first, kPanelFloats), vectors = ceil_div(count, kLanes);
      for (Index vector = 0; vector < vectors; ++vector) {
        const float* const square = rows + (first - chunk.begin + vector * kLanes) * kPanelFloats;
        read_columns({square, count - vector * kLanes, kPanelFloats, pixels, 1},
                     [to = share.transposed + vector * kLanes](Index pixel, Floats values)
                         FCL_LAMBDA { store(to + pixel * kPanelFloats, values); });
      }
      gemm({share.inputs + channels.begin * kPanelFloats, kPanelFloats, share.transposed,
            kPanelFloats, share.recent + first * channels_ + channels.begin * kPanelFloats,
            channels.size(), pixels, vectors, true});
    }
  }

  const Problem problem_;
  const Shape& shape_;
  const WeightGradients gradients_;
  const Plan& plan_;
  const Index channels_, depth_, positions_, sum_count_;
  const WeightMatrix weights_;
  const Im2col im2col_;
  Share* const shares_;
};

}  // namespace

BackwardPass* make_backward(const Problem& problem, const Request& request,
                            const WeightGradients& gradients, Memory memory) {
  return make<Backward>(memory.workspace, problem, request, gradients, memory);
}

}  // namespace fcl::FCL_TARGET::conv::nchw
