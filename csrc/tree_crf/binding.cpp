// Checks the arrays of a tree-CRF call and runs the active target's kernel on them.
//
// Every function takes the fields of problem.py's Problem as a tuple of capsules, fills the ones
// after it, and returns False if a parent, a count or a label is out of range.
#include "common/runtime.h"
#include "tree_crf/capsules.h"
#include "tree_crf/planner.h"

namespace py = pybind11;

namespace fcl {

#define FCL_DECLARE(target)                              \
  namespace target::crf {                                \
  extern const tree_crf::Kernels<float> kFloatKernels;   \
  extern const tree_crf::Kernels<double> kDoubleKernels; \
  }
FCL_FOR_EACH_TARGET(FCL_DECLARE)
#undef FCL_DECLARE

namespace tree_crf {
namespace {

template <class T>
const Kernels<T>& active_kernels() {
#define FCL_PAIR(target) {&target::crf::kFloatKernels, &target::crf::kDoubleKernels},
  static constexpr std::pair<const Kernels<float>*, const Kernels<double>*> kernels[] = {
      FCL_FOR_EACH_TARGET(FCL_PAIR)};
#undef FCL_PAIR
  return *std::get<const Kernels<T>*>(kernels[active_target()]);
}

template <class T>
Scores<T> view_scores(const Structure& structure, const py::tuple& arrays) {
  const Index batch = structure.batch, nodes = structure.nodes, size = structure.label_count;
  Scores<T> scores{};
  scores.emissions = data<T>(arrays[0], "emissions", {batch, nodes, size});
  const char* name = "transitions";
  scores.transitions = structure.tables == Tables::kShared
                           ? optional_data<T>(arrays[1], name, {size, size})
                       : structure.tables == Tables::kPerEdge
                           ? optional_data<T>(arrays[1], name, {nodes, size, size})
                           : optional_data<T>(arrays[1], name, {batch, nodes, size, size});
  scores.start = structure.start_per_node ? optional_data<T>(arrays[2], "start", {nodes, size})
                                          : optional_data<T>(arrays[2], "start", {size});
  return scores;
}

template <class T>
class Request {
 public:
  using Scalar = T;

  Request(const py::tuple& problem, Index threads) : threads_(threads) {
    const py::object emissions = problem[0];
    const Index batch = size_of(emissions, 0), nodes = size_of(emissions, 1);
    const Index size = size_of(emissions, 2);
    if (batch < 1 || nodes < 1 || size < 1 || problem[1].is_none()) {
      throw py::value_error("problem: expected emissions and transitions that are not empty");
    }
    const int table_axes = rank(problem[1]);
    structure.batch = batch;
    structure.nodes = nodes;
    structure.label_count = size;
    structure.tables = table_axes == 2   ? Tables::kShared
                       : table_axes == 3 ? Tables::kPerEdge
                                         : Tables::kPerSample;
    structure.start_per_node = rank(problem[2]) == 2;
    structure.own_trees = rank(problem[3]) == 2;
    structure.parents = structure.own_trees
                            ? data<const Index>(problem[3], "parents", {batch, nodes})
                            : data<const Index>(problem[3], "parents", {nodes});
    structure.mask = reinterpret_cast<const std::uint8_t*>(
        optional_data<const bool>(problem[4], "mask", {batch, nodes}));
    structure.num_labels = optional_data<const Index>(problem[5], "num_labels", {nodes});
    structure.labels = optional_data<const Index>(problem[6], "labels", {batch, nodes});
    scores_ = view_scores<const T>(structure, problem);
  }

  // Calls body(kernels, call) without the GIL, if the trees are valid.
  template <class Body>
  bool run(const Body& body) const {
    const py::gil_scoped_release release;
    const Kernels<T>& kernels = active_kernels<T>();
    const Planner planner(structure, kernels.lanes, std::is_same_v<T, float>, threads_);
    Workspace workspace;
    return planner.plan() && body(kernels, Call<T>{structure, scores_, *planner.plan(), workspace});
  }

  Structure structure{};

 private:
  const Index threads_;
  Scores<const T> scores_;
};

template <class Body>
bool with_request(const py::tuple& problem, Index threads, const Body& body) {
  if (holds<double>(problem[0])) return body(Request<double>(problem, threads));
  return body(Request<float>(problem, threads));
}

template <class T>
void check_saved(const Call<T>& call, Index given) {
  const Index size =
      2 * call.structure.nodes * call.plan.rows * call.plan.row_size + call.structure.batch + 1;
  if (given != size) {
    throw py::value_error("saved: expected " + std::to_string(size) + " values, got " +
                          std::to_string(given));
  }
}

template <class T>
T* output(T* array, Index size) {
  if (array) advise_huge_pages(array, size * sizeof(T));
  return array;
}

Index emissions_size(const Structure& structure) {
  return structure.batch * structure.nodes * structure.label_count;
}

template <class T>
Scores<T> view_gradients(const Structure& structure, const py::tuple& gradients) {
  const Scores<T> results = view_scores<T>(structure, gradients);
  output(results.emissions, emissions_size(structure));
  if (structure.tables != Tables::kShared) {
    const Index tables = structure.tables == Tables::kPerEdge ? 1 : structure.batch;
    output(results.transitions,
           tables * structure.nodes * structure.label_count * structure.label_count);
  }
  return results;
}

bool forward(const py::tuple& problem, py::handle values, py::handle saved, Index threads) {
  return with_request(problem, threads, [&](const auto& request) {
    using T = typename std::decay_t<decltype(request)>::Scalar;
    T* results = data<T>(values, "values", {request.structure.batch});
    const Index size = size_of(saved, 0);
    T* kept = optional_data<T>(saved, "saved", {size});
    return request.run([&](const Kernels<T>& kernels, const Call<T>& call) {
      if (kept) check_saved(call, size);
      return kernels.forward(call, results, output(kept, size));
    });
  });
}

bool backward(const py::tuple& problem, py::handle saved, py::handle grad_values,
              const py::tuple& gradients, Index threads) {
  return with_request(problem, threads, [&](const auto& request) {
    using T = typename std::decay_t<decltype(request)>::Scalar;
    const Structure& structure = request.structure;
    const Index size = size_of(saved, 0);
    const T* kept = data<const T>(saved, "saved", {size});
    const T* incoming = data<const T>(grad_values, "grad_values", {structure.batch});
    const Scores<T> results = view_gradients<T>(structure, gradients);
    return request.run([&](const Kernels<T>& kernels, const Call<T>& call) {
      check_saved(call, size);
      return kernels.backward(call, kept, incoming, results);
    });
  });
}

bool marginals(const py::tuple& problem, py::handle result, Index threads) {
  return with_request(problem, threads, [&](const auto& request) {
    using T = typename std::decay_t<decltype(request)>::Scalar;
    const Structure& structure = request.structure;
    T* found = data<T>(result, "result", {structure.batch, structure.nodes, structure.label_count});
    return request.run([&](const Kernels<T>& kernels, const Call<T>& call) {
      kernels.marginals(call, output(found, emissions_size(structure)));
      return true;
    });
  });
}

bool marginals_backward(const py::tuple& problem, py::handle grad_marginals,
                        const py::tuple& gradients, Index threads) {
  return with_request(problem, threads, [&](const auto& request) {
    using T = typename std::decay_t<decltype(request)>::Scalar;
    const Structure& structure = request.structure;
    const T* incoming = data<const T>(grad_marginals, "grad_marginals",
                                      {structure.batch, structure.nodes, structure.label_count});
    const Scores<T> results = view_gradients<T>(structure, gradients);
    return request.run([&](const Kernels<T>& kernels, const Call<T>& call) {
      kernels.marginals_backward(call, incoming, results);
      return true;
    });
  });
}

bool decode(const py::tuple& problem, py::handle result, Index threads) {
  return with_request(problem, threads, [&](const auto& request) {
    const Structure& structure = request.structure;
    Index* found = data<Index>(result, "result", {structure.batch, structure.nodes});
    return request.run([&](const auto& kernels, const auto& call) {
      kernels.decode(call, output(found, structure.batch * structure.nodes));
      return true;
    });
  });
}

}  // namespace
}  // namespace tree_crf

void bind_tree_crf(py::module_ module) {
  const auto& most = tree_crf::kMostLabelsForSamplesInLanes;
  module.attr("MOST_LABELS_FOR_SAMPLES_IN_LANES") = py::make_tuple(most[0], most[1], most[2]);
  module.def("vector_bytes",
             [] { return tree_crf::active_kernels<float>().lanes * sizeof(float); });
  module.def("forward", tree_crf::forward);
  module.def("backward", tree_crf::backward);
  module.def("marginals", tree_crf::marginals);
  module.def("marginals_backward", tree_crf::marginals_backward);
  module.def("decode", tree_crf::decode);
}

}  // namespace fcl
