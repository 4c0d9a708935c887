#include "crf/unknown.h"

#include "crf/dead_labels.h"
#include "crf/loops.h"
#include "crf/tree.h"

namespace fcl::tree_crf {

template <class T>
double* find_log_partitions(const Call<T>& call) {
  double* totals = allocate<double>(call.workspace, call.structure.batch);
  active_kernels<T>().sums(call.plan).log_partition(call, totals, nullptr);
  return totals;
}

template <class T>
const T* subtract_table_gradients(const Call<T>& call, const T* scales,
                                  const TableGradient<T>* of_tables) {
  const Index batch = call.structure.batch;
  T* negated = allocate_filled(call.workspace, padded_batch(call.structure), T(0));
  for (Index sample = 0; sample < batch; ++sample) negated[sample] = -scales[sample];
  T* saved = allocate<T>(call.workspace, saved_size(call));
  T* of_emissions = allocate<T>(call.workspace, emissions_size(call.structure));
  const SumKernels<T> kernels = active_kernels<T>().sums(call.plan);
  kernels.log_partition(call, allocate<double>(call.workspace, batch), saved);
  kernels.gradients(call, {saved, negated, of_emissions, of_tables});
  return of_emissions;
}

template <class T>
UnknownLabels<T>::UnknownLabels(const Call<T>& call, GoldLabels given, Index most)
    : whole_(call),
      given_(given),
      most_(most),
      slots_(allocate<Index>(call.workspace, call.structure.batch * call.structure.nodes)),
      nodes_(allocate<Index>(call.workspace, call.structure.batch * most)),
      parents_(allocate<Index>(call.workspace, call.structure.batch * most)),
      edge_types_(allocate<Index>(call.workspace, call.structure.batch * most)),
      mask_(allocate_filled<std::uint8_t>(call.workspace, call.structure.batch * most, 0)),
      emissions_(
          allocate<T>(call.workspace, call.structure.batch * most * call.structure.label_count)),
      offsets_(allocate<double>(call.workspace, call.structure.batch)) {
  const Index size = most * call.structure.label_count;
  double* rows = allocate<double>(call.workspace, call.plan.jobs * size);
  for_each_sample(call.structure.batch, call.plan.jobs,
                  [&](Index sample, Index job) { build(sample, rows + job * size); });
}

template <class T>
template <class Body>
void UnknownLabels<T>::for_each_known_neighbour(Index sample, const Body& body) const {
  const Structure structure = whole_.structure;
  const Index size = structure.label_count;
  const Index* slots = slots_ + sample * structure.nodes;
  const Index* labels = given_.labels + sample * structure.nodes;
  if (!mask_[sample * most_]) return;
  for_each_node(structure, sample, [&](Index node, Index parent) {
    if (parent < 0 || (slots[node] < 0) == (slots[parent] < 0)) return;
    const Index table = table_index(structure, sample, node) * size * size;
    if (slots[node] >= 0) {
      body(slots[node], table + labels[parent] * size, 1);
    } else {
      body(slots[parent], table + labels[node], size);
    }
  });
}

// The emissions are summed in double precision, so that a huge score does not swallow the others.
template <class T>
void UnknownLabels<T>::build(Index sample, double* rows) {
  const Structure structure = whole_.structure;
  const Scores<const T> scores = whole_.scores;
  const Index size = structure.label_count, first = sample * most_,
              whole = sample * structure.nodes;
  Index* slots = slots_ + whole;
  Index count = 0;
  for_each_node(structure, sample, [&](Index node, Index parent) {
    slots[node] = -1;
    if (given_.labels[whole + node] >= 0 || count == most_) return;
    nodes_[first + count] = node;
    parents_[first + count] = parent;
    slots[node] = count++;
  });
  const auto add = [&](Index slot, const T* source, Index stride) {
    for (Index label = 0; label < size; ++label)
      rows[slot * size + label] += source[label * stride];
  };
  const Index leaf = scores.end ? leaf_of_chain(structure, sample) : -1;
  for (Index slot = 0; slot < count; ++slot) {
    const Index node = nodes_[first + slot], parent = parents_[first + slot];
    mask_[first + slot] = true;
    parents_[first + slot] = parent < 0 ? -1 : slots[parent];
    edge_types_[first + slot] = table_index(structure, sample, node);
    std::copy_n(scores.emissions + (whole + node) * size, size, rows + slot * size);
    if (parent < 0 && scores.start) add(slot, start_of(structure, scores.start, node), 1);
    if (node == leaf) add(slot, scores.end, 1);
  }
  for_each_known_neighbour(sample, [&](Index slot, Index offset, Index stride) {
    add(slot, scores.transitions + offset, stride);
  });

  offsets_[sample] = 0;
  for (Index slot = 0; slot < count; ++slot, rows += size) {
    const Index node = nodes_[first + slot];
    if (structure.num_labels) {
      std::fill(rows + structure.num_labels[node], rows + size, -__builtin_inf());
    }
    for (Index label = 0; given_.sets && label < size; ++label) {
      rows[label] = given_.sets[(whole + node) * size + label] ? rows[label] : -__builtin_inf();
    }
    double top = -__builtin_inf();
    for (Index label = 0; label < size; ++label) top = top > rows[label] ? top : rows[label];
    if (!__builtin_isfinite(top)) top = 0;
    if (is_huge(top)) __atomic_store_n(&whole_.route.met_huge_score, true, __ATOMIC_RELAXED);
    offsets_[sample] += top;
    T* emissions = emissions_ + (first + slot) * size;
    for (Index label = 0; label < size; ++label) emissions[label] = T(rows[label] - top);
  }
}

template <class T>
Call<T> UnknownLabels<T>::plan_call(Index threads) const {
  const bool has_types = whole_.structure.tables != Tables::kShared;
  Structure structure{};
  structure.batch = whole_.structure.batch;
  structure.nodes = most_;
  structure.label_count = whole_.structure.label_count;
  structure.table_count = whole_.structure.table_count;
  structure.tables = has_types ? Tables::kByType : Tables::kShared;
  structure.own_trees = true;
  structure.own_types = has_types;
  structure.parents = parents_;
  structure.mask = mask_;
  structure.edge_types = has_types ? edge_types_ : nullptr;
  const Plan plan = *make_plan(structure, Choices::kLabelsInLanes, active_kernels<T>().tree.lanes,
                               sizeof(T), threads, whole_.workspace);
  const Scores<const T> scores{emissions_, whole_.scores.transitions, nullptr, nullptr};
  return {structure, scores, plan, whole_.workspace, whole_.interrupts, whole_.route};
}

template <class T>
const double* UnknownLabels<T>::log_partitions() const {
  const Call<T> call = plan_call(whole_.plan.jobs);
  double* totals = find_log_partitions(call);
  for (Index sample = 0; sample < call.structure.batch; ++sample)
    totals[sample] += offsets_[sample];
  return totals;
}

template <class T>
void UnknownLabels<T>::subtract_gradient(const T* scales, T* of_emissions,
                                         const TableGradient<T>* of_tables, Index jobs) const {
  const Call<T> call = plan_call(jobs);
  const Index batch = call.structure.batch, size = call.structure.label_count;
  const T* of_rows = subtract_table_gradients(call, scales, of_tables);
  for_each_sample(batch, jobs, [&](Index sample, Index job) {
    const T* rows = of_rows + sample * most_ * size;
    for (Index slot = 0; slot < most_ && mask_[sample * most_ + slot]; ++slot) {
      const Index node = nodes_[sample * most_ + slot];
      T* destination = of_emissions + (sample * whole_.structure.nodes + node) * size;
      for (Index label = 0; label < size; ++label) destination[label] += rows[slot * size + label];
    }
    const TableGradient<T> of_table = of_tables[job];
    for_each_known_neighbour(sample, [&](Index slot, Index offset, Index stride) {
      for (Index label = 0; label < size; ++label) {
        add_to(of_table, offset + label * stride, rows[slot * size + label]);
      }
    });
  });
}

template double* find_log_partitions(const Call<float>&);
template double* find_log_partitions(const Call<double>&);
template const float* subtract_table_gradients(const Call<float>&, const float*,
                                               const TableGradient<float>*);
template const double* subtract_table_gradients(const Call<double>&, const double*,
                                                const TableGradient<double>*);
template class UnknownLabels<float>;
template class UnknownLabels<double>;

}  // namespace fcl::tree_crf
