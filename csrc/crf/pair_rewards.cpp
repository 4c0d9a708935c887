#include "crf/pair_rewards.h"

#include "crf/loops.h"
#include "crf/tree.h"

namespace fcl::tree_crf {

template <class T>
PairRewards<T>::PairRewards(const Call<T>& call, T* pair_marginals, const T* grad)
    : call_(call),
      of_pairs_(pair_marginals),
      rewards_(allocate_filled(call.workspace, emissions_size(call.structure), T(0))),
      of_beliefs_(allocate_filled(call.workspace, emissions_size(call.structure), T(0))) {
  const Index nodes = call.structure.nodes, size = call.structure.label_count;
  for_each_sample(call.structure.batch, call.plan.jobs, [&](Index sample, Index) {
    for_each_node(call.structure, sample, [&](Index node, Index parent) {
      T* of_belief = of_beliefs_ + (sample * nodes + node) * size;
      for (Index above = 0; parent >= 0 && above < size; ++above) {
        const Index row = ((sample * nodes + node) * size + above) * size;
        T* pairs = of_pairs_ + row;
        // The gradient of an impossible pair's logarithm is NaN, and must go no further.
        const auto incoming = [&](Index label) {
          return pairs[label] != 0 ? grad[row + label] : 0;
        };
        double marginal = 0, weighted = 0;
        for (Index label = 0; label < size; ++label) {
          marginal += pairs[label];
          weighted += double(pairs[label]) * incoming(label);
        }
        const T expected = marginal == 0 ? 0 : T(weighted / marginal);
        rewards_[(sample * nodes + parent) * size + above] += expected;
        for (Index label = 0; label < size; ++label) {
          of_belief[label] += pairs[label] *= incoming(label) - expected;
        }
      }
    });
  });
}

template <class T>
void PairRewards<T>::add_to_tables(TableGradients<T>& tables) const {
  const Structure& structure = call_.structure;
  const Index size = table_size(structure);
  for_each_sample(structure.batch, tables.share_by_sample(), [&](Index sample, Index job) {
    const TableGradient<T> gradient = tables.by_job()[job];
    for_each_node(structure, sample, [&](Index node, Index parent) {
      const T* pairs = of_pairs_ + (sample * structure.nodes + node) * size;
      const Index first = table_index(structure, sample, node) * size;
      for (Index at = 0; parent >= 0 && at < size; ++at) add_to(gradient, first + at, pairs[at]);
    });
  });
}

template class PairRewards<float>;
template class PairRewards<double>;

}  // namespace fcl::tree_crf
