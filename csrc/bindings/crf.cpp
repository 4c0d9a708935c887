// The tree CRF's functions in the extension.
//
// Every function takes problem.py's Problem and fills the tensors after it. It returns the route
// that it took, or None if the parents form a cycle or an index is out of range.
#include "bindings/crf_request.h"

namespace py = pybind11;

namespace fcl {
namespace tree_crf {
namespace {

bool holds_doubles(py::handle problem) {
  return holds(describe(FCL_FIELD(problem, emissions).value, "emissions"), kTypeOf<double>);
}

bool accepts(py::handle problem) {
  Fit fit;
  holds_doubles(problem) ? void(read_problem<double>(problem, fit))
                         : void(read_problem<float>(problem, fit));
  return fit.fits;
}

// Calls body(request, a value of the scores' type).
template <class Body>
py::object with_request(py::handle problem, const Body& body) {
  if (holds_doubles(problem)) return body(Request<double>(problem), double{});
  return body(Request<float>(problem), float{});
}

py::object forward(py::handle problem, py::handle values, py::handle saved, bool mean,
                   Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(threads, &Queries<T>::forward,
                       request.template values<T>(values, "values", mean), request.to_save(saved));
  });
}

py::object backward(py::handle problem, py::handle saved, py::handle grad, bool mean,
                    py::handle gradients) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(1, &Queries<T>::backward, request.saved(saved),
                       request.template values<const T>(grad, "grad", mean),
                       request.gradients(gradients));
  });
}

py::object marginals(py::handle problem, py::handle result, py::handle saved, Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(threads, &Queries<T>::marginals,
                       request.template like_emissions<T>(result, "result"),
                       request.to_save(saved));
  });
}

py::object marginals_backward(py::handle problem, py::handle saved, py::handle grad,
                              py::handle gradients) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(1, &Queries<T>::marginals_backward, request.saved(saved),
                       request.template like_emissions<const T>(grad, "grad"),
                       request.gradients(gradients));
  });
}

py::object entropy(py::handle problem, py::handle result, py::handle saved, Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(threads, &Queries<T>::entropy,
                       request.tensors.template dense<T>(result, "result", {request.batch()}),
                       request.to_save(saved));
  });
}

py::object entropy_backward(py::handle problem, py::handle saved, py::handle grad,
                            py::handle gradients) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(1, &Queries<T>::entropy_backward, request.saved(saved),
                       request.tensors.template dense<const T>(grad, "grad", {request.batch()}),
                       request.gradients(gradients));
  });
}

py::object pair_marginals(py::handle problem, py::handle result, Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(threads, &Queries<T>::pair_marginals,
                       request.template by_pair<T>(result, "result"));
  });
}

py::object pair_marginals_backward(py::handle problem, py::handle grad, py::handle gradients,
                                   Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    return request.run(threads, &Queries<T>::pair_marginals_backward,
                       request.template by_pair<const T>(grad, "grad"),
                       request.gradients(gradients));
  });
}

py::object decode(py::handle problem, py::handle labels, Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    const Tensors::Sizes sizes{request.batch(), request.nodes()};
    return request.run(threads, &Queries<decltype(scalar)>::decode,
                       request.tensors.template dense<Index>(labels, "labels", sizes));
  });
}

py::object topk(py::handle problem, py::handle scores, py::handle labels, Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    const Index k = at_least(1, size_of(scores, 1, "scores"), "k");
    return request.run(threads, &Queries<T>::topk, k,
                       request.tensors.template dense<T>(scores, "scores", {request.batch(), k}),
                       request.labellings(labels, k));
  });
}

py::object sample(py::handle problem, py::handle noise, py::handle labels, Index threads) {
  return with_request(problem, [&](auto request, auto scalar) {
    using T = decltype(scalar);
    const Index draws = at_least(1, size_of(noise, 1, "noise"), "num_samples");
    const Tensors::Sizes sizes{request.batch(), draws, request.nodes()};
    return request.run(threads, &Queries<T>::sample,
                       request.tensors.template dense<const T>(noise, "noise", sizes), draws,
                       request.labellings(labels, draws));
  });
}

const char* algorithm_name(const Route& route) {
  constexpr const char* names[] = {"labels in lanes", "samples in lanes", "binary", "chain"};
  return names[int(route.algorithm)];
}

}  // namespace
}  // namespace tree_crf

void bind_tree_crf(py::module_ module) {
  using namespace tree_crf;
  using namespace py::literals;
  py::list most_labels;
  for (const Index most : kMostLabelsForSamplesInLanes) most_labels.append(most);
  module.attr("MOST_LABELS_FOR_SAMPLES_IN_LANES") = py::tuple(most_labels);
  module.attr("WIDEST_VECTOR_BYTES") = kWidestVectorBytes;
  module.attr("SAVED_PLANES") = kSavedPlanes;
  module.attr("SAVED_PER_SAMPLE") = kSavedPerSample;
  module.attr("SAVED_NOTES") = kSavedNotes;
  py::class_<Route>(module, "Route", py::module_local())
      .def_property_readonly("algorithm", algorithm_name)
      .def_readonly("threads", &Route::threads)
      .def_readonly("sparse_edges", &Route::sparse_edges)
      .def_readonly("redone_edges", &Route::redone_edges)
      .def_readonly("unknown_nodes", &Route::unknown_nodes)
      .def_readonly("binary_gave_up", &Route::binary_gave_up)
      .def_readonly("met_huge_score", &Route::met_huge_score)
      .def_readonly("declined", &Route::declined)
      .def_readonly("repeated_forward", &Route::repeated_forward);
  module.def("accepts", accepts, "problem"_a);
  module.def("forward", forward, "problem"_a, "values"_a, "saved"_a, "mean"_a, "threads"_a);
  module.def("backward", backward, "problem"_a, "saved"_a, "grad"_a, "mean"_a, "gradients"_a);
  module.def("marginals", marginals, "problem"_a, "result"_a, "saved"_a, "threads"_a);
  module.def("marginals_backward", marginals_backward, "problem"_a, "saved"_a, "grad"_a,
             "gradients"_a);
  module.def("entropy", entropy, "problem"_a, "result"_a, "saved"_a, "threads"_a);
  module.def("entropy_backward", entropy_backward, "problem"_a, "saved"_a, "grad"_a, "gradients"_a);
  module.def("pair_marginals", pair_marginals, "problem"_a, "result"_a, "threads"_a);
  module.def("pair_marginals_backward", pair_marginals_backward, "problem"_a, "grad"_a,
             "gradients"_a, "threads"_a);
  module.def("decode", decode, "problem"_a, "labels"_a, "threads"_a);
  module.def("topk", topk, "problem"_a, "scores"_a, "labels"_a, "threads"_a);
  module.def("sample", sample, "problem"_a, "noise"_a, "labels"_a, "threads"_a);
}

}  // namespace fcl
