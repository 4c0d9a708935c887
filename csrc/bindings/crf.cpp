// Checks the arrays of a tree-CRF call and runs the active target's kernel on them.
//
// Every function takes problem.py's Problem, fills the tensors after it, and returns False if a
// parent, a count or a label is out of range.
#include <algorithm>
#include <numeric>

#include "runtime/targets.h"
#include "target_list.h"
#include "bindings/dense_tensors.h"
#include "crf/planner.h"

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

// A float holds this exactly.
constexpr Index kMostThreads = 4096;

template <class T>
class Request : public DenseTensors {
 public:
  using Scalar = T;

  explicit Request(const py::tuple& problem) {
    const py::object emissions = problem[0], transitions = problem[1], start = problem[2];
    const py::object parents = problem[3];
    const Index batch = structure.batch = size_of(emissions, 0);
    const Index nodes = structure.nodes = size_of(emissions, 1);
    const Index size = structure.label_count = size_of(emissions, 2);
    scores_.emissions = like_emissions<const T>(emissions, "emissions");
    scores_.transitions = data<const T>(transitions, "transitions", {batch, nodes, size, size}, 2);
    scores_.start = optional_data<const T>(start, "start", {nodes, size}, 1);
    structure.tables = Tables(std::clamp(rank(transitions) - 2, 0, 2));
    structure.start_per_node = rank(start) == 2;
    structure.own_trees = rank(parents) == 2;
    structure.parents = data<const Index>(parents, "parents", {batch, nodes}, 1);
    structure.mask = optional_data<const std::uint8_t>(problem[4], "mask", {batch, nodes});
    structure.num_labels = optional_data<const Index>(problem[5], "num_labels", {nodes});
    structure.labels = optional_data<const Index>(problem[6], "labels", {batch, nodes});
  }

  template <class Value>
  Value* like_emissions(py::handle tensor, const char* name) {
    return data<Value>(tensor, name, {structure.batch, structure.nodes, structure.label_count});
  }

  // Returns an array that a kernel will fill.
  template <class Value>
  Value* output(Value* array, py::handle tensor) const {
    Index size = sizeof(Value);
    for (int axis = 0; array && axis < rank(tensor); ++axis) size *= size_of(tensor, axis);
    if (array) advise_huge_pages(array, size);
    return array;
  }

  Scores<T> gradients(const py::tuple& arrays) {
    const Index batch = structure.batch, nodes = structure.nodes, size = structure.label_count;
    const py::object emissions = arrays[0], transitions = arrays[1], start = arrays[2];
    const Sizes tables[] = {{size, size}, {nodes, size, size}, {batch, nodes, size, size}};
    const Sizes starts[] = {{size}, {nodes, size}};
    return {output(like_emissions<T>(emissions, "emissions"), emissions),
            output(optional_data<T>(transitions, "transitions", tables[int(structure.tables)]),
                   transitions),
            optional_data<T>(start, "start", starts[structure.start_per_node])};
  }

  // Calls body(kernels, call) without the GIL, if all arrays fit and a shared tree is valid.
  template <class Body>
  bool run(Index threads, const Body& body) const {
    check();
    const py::gil_scoped_release release;
    const Kernels<T>& kernels = active_kernels<T>();
    Workspace workspace;
    const std::optional<Plan> plan =
        make_plan(structure, kernels.lanes, sizeof(T), std::min(threads, kMostThreads), workspace);
    return plan && body(kernels, Call<T>{structure, scores_, *plan, workspace});
  }

  Structure structure{};

 private:
  Scores<const T> scores_{};
};

template <class Body>
bool with_request(const py::tuple& problem, const Body& body) {
  if (describe(problem[0], "emissions").holds(kTypeOf<double>)) {
    return body(Request<double>(problem));
  }
  return body(Request<float>(problem));
}

// The parts of Saved, and then the count of threads, since the planes' order depends on the plan.
template <class T>
class SavedArray {
 public:
  template <class Request>
  SavedArray(Request& request, py::handle tensor, Index planes)
      : planes_(planes), size_(size_of(tensor, 0)) {
    if constexpr (std::is_const_v<T>) {
      data_ = request.template data<T>(tensor, "saved", {size_});
    } else {
      data_ = request.output(request.template optional_data<T>(tensor, "saved", {size_}), tensor);
    }
  }

  Index threads() const {
    const double count = data_ ? data_[size_ - 1] : 1;
    return count >= 1 ? Index(std::min<double>(count, kMostThreads)) : 1;
  }

  template <class Call>
  Saved<T> parts(const Call& call, [[maybe_unused]] Index threads = 0) const {
    if (!data_) return {};
    const Index batch = call.structure.batch;
    const Index size = planes_ * call.structure.nodes * call.plan.rows * call.plan.row_size;
    if (size_ != size + batch + 2) {
      throw py::value_error("saved: expected " + std::to_string(size + batch + 2) +
                            " values, got " + std::to_string(size_));
    }
    if constexpr (!std::is_const_v<T>) data_[size_ - 1] = T(threads);
    return {data_, data_ + size, data_ + size + batch};
  }

 private:
  const Index planes_, size_;
  T* data_;
};

bool accepts(const py::tuple& problem) {
  return with_request(problem, [](auto request) { return request.all_fit(); });
}

// One value per sample, or a scalar for their sum or mean.
template <class T, class Request>
T* view_values(Request& request, py::handle tensor, const char* name) {
  return request.template data<T>(tensor, name, {request.structure.batch}, 1);
}

bool forward(const py::tuple& problem, py::handle values, py::handle saved, bool mean,
             Index threads) {
  return with_request(problem, [&](auto request) {
    using T = typename decltype(request)::Scalar;
    T* results = view_values<T>(request, values, "values");
    const bool reduce = rank(values) == 0;
    const SavedArray<T> kept(request, saved, kValuePlanes);
    return request.run(threads, [&](const Kernels<T>& kernels, const Call<T>& call) {
      const Index batch = call.structure.batch;
      T* by_sample = reduce ? allocate<T>(call.workspace, batch) : results;
      if (!kernels.forward(call, by_sample, kept.parts(call, threads))) return false;
      if (reduce) {
        *results = T(std::accumulate(by_sample, by_sample + batch, 0.0) / (mean ? batch : 1));
      }
      return true;
    });
  });
}

bool backward(const py::tuple& problem, py::handle saved, py::handle grad_values, bool mean,
              const py::tuple& gradients) {
  return with_request(problem, [&](auto request) {
    using T = typename decltype(request)::Scalar;
    const T* incoming = view_values<const T>(request, grad_values, "grad_values");
    const bool reduced = rank(grad_values) == 0;
    const SavedArray<const T> kept(request, saved, kValuePlanes);
    const Scores<T> results = request.gradients(gradients);
    return request.run(kept.threads(), [&](const Kernels<T>& kernels, const Call<T>& call) {
      if (reduced) {
        const Index batch = call.structure.batch;
        T* by_sample = allocate<T>(call.workspace, batch);
        std::fill_n(by_sample, batch, *incoming / T(mean ? batch : 1));
        incoming = by_sample;
      }
      return kernels.backward(call, kept.parts(call), incoming, results);
    });
  });
}

bool marginals(const py::tuple& problem, py::handle result, py::handle saved, Index threads) {
  return with_request(problem, [&](auto request) {
    using T = typename decltype(request)::Scalar;
    T* found = request.output(request.template like_emissions<T>(result, "result"), result);
    const SavedArray<T> kept(request, saved, kMarginalPlanes);
    return request.run(threads, [&](const Kernels<T>& kernels, const Call<T>& call) {
      return kernels.marginals(call, found, kept.parts(call, threads));
    });
  });
}

bool marginals_backward(const py::tuple& problem, py::handle saved, py::handle grad_marginals,
                        const py::tuple& gradients) {
  return with_request(problem, [&](auto request) {
    using T = typename decltype(request)::Scalar;
    const T* incoming = request.template like_emissions<const T>(grad_marginals, "grad_marginals");
    const SavedArray<const T> kept(request, saved, kMarginalPlanes);
    const Scores<T> results = request.gradients(gradients);
    return request.run(kept.threads(), [&](const Kernels<T>& kernels, const Call<T>& call) {
      return kernels.marginals_backward(call, kept.parts(call), incoming, results);
    });
  });
}

bool decode(const py::tuple& problem, py::handle result, Index threads) {
  return with_request(problem, [&](auto request) {
    const Index batch = request.structure.batch, nodes = request.structure.nodes;
    Index* found =
        request.output(request.template data<Index>(result, "result", {batch, nodes}), result);
    return request.run(threads, [&](const auto& kernels, const auto& call) {
      return kernels.decode(call, found);
    });
  });
}

}  // namespace
}  // namespace tree_crf

void bind_tree_crf(py::module_ module) {
  const auto& most = tree_crf::kMostLabelsForSamplesInLanes;
  module.attr("MOST_LABELS_FOR_SAMPLES_IN_LANES") = py::make_tuple(most[0], most[1], most[2]);
  module.attr("VALUE_PLANES") = tree_crf::kValuePlanes;
  module.attr("MARGINAL_PLANES") = tree_crf::kMarginalPlanes;
  module.def("vector_bytes",
             [] { return tree_crf::active_kernels<float>().lanes * sizeof(float); });
  module.def("accepts", tree_crf::accepts);
  module.def("forward", tree_crf::forward);
  module.def("backward", tree_crf::backward);
  module.def("marginals", tree_crf::marginals);
  module.def("marginals_backward", tree_crf::marginals_backward);
  module.def("decode", tree_crf::decode);
}

}  // namespace fcl
