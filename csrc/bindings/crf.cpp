// Reads the tensors of a tree-CRF call and runs its query.
//
// Every function takes problem.py's Problem and fills the tensors after it. It returns the route
// that it took, or None if the parents form a cycle or an index is out of range.
#include <algorithm>

#include "bindings/tensors.h"
#include "crf/queries.h"

namespace py = pybind11;

namespace fcl {
namespace tree_crf {
namespace {

// Stands in for `Tensors` to tell whether dtypes, shapes and devices are right, without copying.
class Fit {
 public:
  template <class T>
  T* optional_dense(py::handle tensor, const char* name, Tensors::Sizes sizes,
                    int optional_axes = 0) {
    if (tensor.is_none()) return nullptr;
    const DLTensor found = describe(tensor, name);
    const int skipped = int(sizes.size()) - found.ndim;
    fits &= holds(found, kTypeOf<std::remove_const_t<T>>) && found.device.device_type == kDLCPU &&
            found.data && skipped >= 0 && skipped <= optional_axes &&
            std::equal(sizes.begin() + skipped, sizes.end(), found.shape);
    return static_cast<T*>(found.data);
  }

  template <class T>
  T* dense(py::handle tensor, const char* name, Tensors::Sizes sizes, int optional_axes = 0) {
    fits &= !tensor.is_none();
    return optional_dense<T>(tensor, name, sizes, optional_axes);
  }

  bool fits = true;
};

void require(bool holds, const char* name, const char* expected) {
  if (!holds) refuse(name, expected, "a tensor");
}

// A member of a named tuple. Looking it up by an interned name takes a third of the time.
struct Field {
  py::object value;
  const char* name;
};
#define FCL_FIELD(owner, name)                                         \
  Field {                                                              \
    owner.attr([] {                                                    \
      static const py::handle key = PyUnicode_InternFromString(#name); \
      return key;                                                      \
    }()),                                                              \
        #name                                                          \
  }

// The tensors stay alive, since `fields` holds them.
template <class T, class Reader>
Problem<T> read_problem(py::handle fields, Reader& reader) {
  const py::object emissions = FCL_FIELD(fields, emissions).value,
                   transitions = FCL_FIELD(fields, transitions).value;
  const py::object start = FCL_FIELD(fields, start).value,
                   parents = FCL_FIELD(fields, parents).value;
  const py::object edge_types = FCL_FIELD(fields, edge_types).value;
  const auto flags = [&](const Field& field, Tensors::Sizes sizes) {
    return reader.template optional_dense<const std::uint8_t>(field.value, field.name, sizes);
  };
  const auto indices = [&](const Field& field, Tensors::Sizes sizes, int optional_axes = 0) {
    return reader.template optional_dense<const Index>(field.value, field.name, sizes,
                                                       optional_axes);
  };
  const auto size_along = [&](int axis) {
    return at_least(1, size_of(emissions, axis, "emissions"), "emissions");
  };

  Problem<T> problem{};
  auto& [structure, scores, allowed, gold] = problem;
  const Index batch = structure.batch = size_along(0), nodes = structure.nodes = size_along(1);
  const Index size = structure.label_count = size_along(2);
  scores.emissions = reader.template dense<const T>(emissions, "emissions", {batch, nodes, size});
  if (edge_types.is_none()) {
    scores.transitions =
        reader.template dense<const T>(transitions, "transitions", {batch, nodes, size, size}, 2);
    const int leading_axes = std::clamp(rank_of(transitions, "transitions") - 2, 0, 2);
    structure.tables = Tables(leading_axes);
    structure.table_count = (leading_axes > 0 ? nodes : 1) * (leading_axes > 1 ? batch : 1);
  } else {
    structure.tables = Tables::kByType;
    structure.table_count = at_least(1, size_of(transitions, 0, "transitions"), "transitions");
    scores.transitions = reader.template dense<const T>(transitions, "transitions",
                                                        {structure.table_count, size, size});
    structure.edge_types = indices(FCL_FIELD(fields, edge_types), {batch, nodes}, 1);
    structure.own_types = rank_of(edge_types, "edge_types") == 2;
  }
  scores.start = reader.template optional_dense<const T>(start, "start", {nodes, size}, 1);
  scores.end = reader.template optional_dense<const T>(FCL_FIELD(fields, end).value, "end", {size});
  structure.start_per_node = rank_of(start, "start") == 2;
  structure.own_trees = rank_of(parents, "parents") == 2;
  structure.reverse = FCL_FIELD(fields, reverse).value.cast<bool>();
  structure.parents = indices(FCL_FIELD(fields, parents), {batch, nodes}, 1);
  structure.mask = flags(FCL_FIELD(fields, mask), {batch, nodes});
  structure.num_labels = indices(FCL_FIELD(fields, num_labels), {nodes});
  allowed = {flags(FCL_FIELD(fields, allowed), {size, size}),
             flags(FCL_FIELD(fields, allowed_start), {size}),
             flags(FCL_FIELD(fields, allowed_end), {size})};
  gold = {indices(FCL_FIELD(fields, labels), {batch, nodes}),
          flags(FCL_FIELD(fields, label_sets), {batch, nodes, size})};

  require(!structure.parents || !(scores.end || structure.reverse), "parents", "None in a chain");
  require(structure.parents || !structure.start_per_node, "start", "one axis in a chain");
  require(scores.start || !allowed.start, "allowed_start", "None without start");
  require(scores.end || !allowed.end, "allowed_end", "None without end");
  require(!gold.labels || !gold.sets, "label_sets", "None beside labels");
  return problem;
}

// One call's tensors.
template <class T>
class Request {
 public:
  using Scalar = T;

  explicit Request(py::handle fields) : problem_(read_problem<T>(fields, tensors)) {}

  template <class Value>
  Value* like_emissions(py::handle tensor, const char* name) {
    return tensors.dense<Value>(tensor, name, {batch(), nodes(), size()});
  }

  template <class Value>
  Value* by_pair(py::handle tensor, const char* name) {
    return tensors.dense<Value>(tensor, name, {batch(), nodes(), size(), size()});
  }

  template <class Value>
  Values<Value> values(py::handle tensor, const char* name, bool mean) {
    return {tensors.dense<Value>(tensor, name, {batch()}, 1), rank_of(tensor, name) == 0, mean};
  }

  // The labellings of a query that gives several for each sample.
  Index* labellings(py::handle tensor, Index count) {
    return tensors.dense<Index>(tensor, "labels", {batch(), count, nodes()});
  }

  Saved<T> to_save(py::handle tensor) {
    const Index size = size_of(tensor, 0, "saved");
    return {tensors.optional_dense<T>(tensor, "saved", {size}), size};
  }

  Saved<const T> saved(py::handle tensor) {
    const Index size = size_of(tensor, 0, "saved");
    return {tensors.dense<const T>(tensor, "saved", {size}), size};
  }

  Scores<T> gradients(py::handle fields) {
    const Structure& structure = problem_.structure;
    const auto read = [&](const Field& field, Tensors::Sizes sizes) {
      return tensors.optional_dense<T>(field.value, field.name, sizes);
    };
    const Field tables = FCL_FIELD(fields, transitions), start = FCL_FIELD(fields, start);
    return {like_emissions<T>(FCL_FIELD(fields, emissions).value, "emissions"),
            structure.tables == Tables::kShared ? read(tables, {size(), size()})
            : structure.tables == Tables::kPerSample
                ? read(tables, {batch(), nodes(), size(), size()})
                : read(tables, {structure.table_count, size(), size()}),
            structure.start_per_node ? read(start, {nodes(), size()}) : read(start, {size()}),
            read(FCL_FIELD(fields, end), {size()})};
  }

  // Calls a member of Queries, without the GIL.
  template <class Query, class... Arguments>
  py::object run(Index threads, Query query, Arguments... arguments) const {
    Route route;
    {
      const py::gil_scoped_release release;
      Queries<T> queries(problem_, threads);
      if ((queries.*query)(arguments...)) {
        route = queries.route();
      } else {
        route.threads = 0;
      }
    }
    return route.threads ? py::cast(route) : py::none();
  }

  Index batch() const { return problem_.structure.batch; }
  Index nodes() const { return problem_.structure.nodes; }
  Index size() const { return problem_.structure.label_count; }

  Tensors tensors;

 private:
  const Problem<T> problem_;
};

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
