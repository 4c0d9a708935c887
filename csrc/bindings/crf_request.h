// Reads the tensors of a tree-CRF call.
#pragma once

#include <algorithm>

#include "bindings/tensors.h"
#include "crf/queries.h"

namespace fcl::tree_crf {

namespace py = pybind11;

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

inline void require(bool holds, const char* name, const char* expected) {
  if (!holds) refuse(name, expected, "a tensor");
}

// A member of a named tuple.
struct Field {
  py::object value;
  const char* name;
};
#define FCL_FIELD(owner, name) \
  Field { FCL_ATTR(owner, #name), #name }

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
    std::optional<Route> route;
    {
      const py::gil_scoped_release release;
      Queries<T> queries(problem_, threads);
      if ((queries.*query)(arguments...)) route = queries.route();
    }
    return route ? py::cast(*route) : py::none();
  }

  Index batch() const { return problem_.structure.batch; }
  Index nodes() const { return problem_.structure.nodes; }
  Index size() const { return problem_.structure.label_count; }

  Tensors tensors;

 private:
  const Problem<T> problem_;
};

}  // namespace fcl::tree_crf
