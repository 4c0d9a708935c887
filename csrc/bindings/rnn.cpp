// Binds the recurrent kernels. Arguments are ops/rnn/problem.py's.
#include "bindings/rnn.h"

#include <algorithm>
#include <cstring>

#include "runtime/targets.h"
#include "target_list.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace fcl {

#define FCL_DECLARE(target)                \
  namespace target::rnn {                  \
  extern const fcl::rnn::Kernels kKernels; \
  }
FCL_FOR_EACH_TARGET(FCL_DECLARE)
#undef FCL_DECLARE

namespace rnn {
namespace {

Activation activation_of(py::handle options, const char* field) {
  const auto name = options.attr(field).cast<std::string>();
  int number = 0;
  for (const char* known : kActivationNames) {
    if (name == known) return Activation(number);
    ++number;
  }
  refuse(field, "a known one", name);
}

CellOptions cell_options(py::handle options) {
  const auto name = options.attr("cell").cast<std::string>();
  const auto* const cell = std::find_if(
      kCells, kCells + kCellCount, [&](const CellTraits& known) { return name == known.name; });
  if (cell == kCells + kCellCount) refuse("cell", "a known one", name);
  CellOptions result{int(cell - kCells),
                     activation_of(options, "activation"),
                     activation_of(options, "gate_activation"),
                     {}};
  const auto order = options.attr("gate_order").cast<std::string>();
  for (int gate = 0; gate < cell->gates; ++gate) {
    const auto position = order.find(cell->gate_names[gate]);
    if (int(order.size()) != cell->gates || position == order.npos) {
      refuse("gate_order", std::string("an order of ") + cell->gate_names, order);
    }
    result.position[gate] = int(position);
  }
  return result;
}

// Reads a call's tensors, which must all fit its operands.
class Call {
 public:
  Call(const Options& options, py::handle operands) : cell_(kCells[options.cell.cell]) {
    layer.cell = options.cell;
    layer.reverse = options.reverse;
    read_sizes(options, operands);
    read_operands(operands);
  }

  Layer layer{};

  template <class T>
  T* saved(py::handle tensor) {
    return tensors_.optional_dense<T>(tensor, "saved", {saved_values() + kNoteFloats});
  }
  Index saved_values() const {
    return checked_product(
        {sizes_.steps, sizes_.batch, sizes_.hidden_channels, pixels(), cell_.saved});
  }

  Results results(py::handle tensors, float* saved) {
    return {
        sequence<float>(FCL_ATTR(tensors, "output"), "output", sizes_.hidden_channels, pixels()),
        state<float>(FCL_ATTR(tensors, "h_n"), "h_n"),
        state<float>(FCL_ATTR(tensors, "c_n"), "c_n"), saved};
  }

  ResultGradients incoming(py::handle tensors, const float* saved) {
    if (saved == nullptr) refuse("saved", "a tensor", "None");
    Notes notes;
    std::memcpy(&notes, saved + saved_values(), sizeof notes);
    const bool has_slots =
        notes.slot_samples == 1 || (notes.pixels_in_lanes == 1 && !sizes_.has_mask &&
                                    notes.slot_samples > 1 && notes.slot_samples <= sizes_.batch);
    if (notes.lanes != active_kernels().lanes || !has_slots || !(notes.max_growth >= 0)) {
      refuse("saved", "what the forward pass left on this instruction set", "something else");
    }
    return {sequence<const float>(FCL_ATTR(tensors, "output"), "grad_output",
                                  sizes_.hidden_channels, pixels()),
            state<const float>(FCL_ATTR(tensors, "h_n"), "grad_h_n"),
            state<const float>(FCL_ATTR(tensors, "c_n"), "grad_c_n"), saved, notes};
  }

  Gradients gradients(py::handle tensors, py::handle sums, py::handle second_input) {
    Gradients result{};
    result.sums = sequence<float>(sums, "grad_sums", gate_channels(), pixels());
    result.second_input =
        sequence<float>(second_input, "second_input", sizes_.hidden_channels, pixels());
    if (layer.input.data) {
      result.input =
          tensors_.optional_view<float>(FCL_ATTR(tensors, "input"), "grad_input", layer.input.size);
      result.weight[kInput] = conv::open_weight_gradient(tensors_, FCL_ATTR(tensors, "weight_ih"),
                                                         "grad_weight_ih", layer.weight[kInput]);
    } else {
      result.convolved_input =
          sequence<float>(FCL_ATTR(tensors, "input"), "grad_input", gate_channels(), pixels());
    }
    result.weight[kHidden] = conv::open_weight_gradient(tensors_, FCL_ATTR(tensors, "weight_hh"),
                                                        "grad_weight_hh", layer.weight[kHidden]);
    result.bias =
        tensors_.optional_view<float>(FCL_ATTR(tensors, "bias"), "grad_bias", {gate_channels()});
    const py::object parameter = FCL_ATTR(tensors, "cell_parameter");
    if (layer.pixel_parameter.data) {
      result.pixel_parameter = tensors_.optional_view<float>(parameter, "grad_cell_parameter",
                                                             layer.pixel_parameter.size);
    } else {
      result.channel_parameter =
          tensors_.optional_view<float>(parameter, "grad_cell_parameter", {parameter_channels()});
    }
    result.h_0 = state<float>(FCL_ATTR(tensors, "h_0"), "grad_h_0");
    result.c_0 = state<float>(FCL_ATTR(tensors, "c_0"), "grad_c_0");
    return result;
  }

  const conv::Cropping& cropping(Source source) const { return *croppings_[source]; }

  void crop_weights(Workspace& workspace) {
    for (const Source source : {kHidden, kInput})
      layer.weight[source] = cropping(source).crop(layer.weight[source], workspace);
  }

  py::object report(const Outcome& outcome, bool is_wanted) const {
    const double cycles = outcome.stages.cycles + outcome.projection.cycles;
    const double ideal_cycles = outcome.stages.ideal_cycles + outcome.projection.ideal_cycles;
    if (!is_wanted && cycles <= conv::kSlowdownToReport * ideal_cycles &&
        outcome.restraint <= conv::kSlowdownToReport)
      return py::none();
    py::dict fields("batching"_a = describe(outcome.schedule.batching),
                    "main"_a = describe(outcome.stages, sizes_.geometry),
                    "span"_a = outcome.schedule.span, "restraint"_a = outcome.restraint);
    if (outcome.projection.plan.points)
      fields["projection"] = describe(outcome.projection, sizes_.input_geometry);
    return fields;
  }

 private:
  Index pixels() const { return sizes_.geometry.output_pixels; }
  Index gate_channels() const { return checked_product({cell_.gates, sizes_.hidden_channels}); }
  Index parameter_channels() const { return cell_.parameters * sizes_.hidden_channels; }

  template <class T>
  View<T, 3> state(py::handle tensor, const char* name) {
    return tensors_.optional_view<T>(tensor, name,
                                     {sizes_.batch, sizes_.hidden_channels, pixels()});
  }
  template <class T>
  View<T, 4> sequence(py::handle tensor, const char* name, Index channels, Index pixels) {
    return tensors_.optional_view<T>(tensor, name, {sizes_.steps, sizes_.batch, channels, pixels});
  }

  void read_sizes(const Options& options, py::handle operands) {
    const DLTensor weight_hh = describe(FCL_ATTR(operands, "weight_hh"), "weight_hh");
    const conv::AxisSizes kernel = conv::trailing_sizes(weight_hh, 2, "kernel_size");
    py::object like = FCL_ATTR(operands, "input");
    const bool has_input = !like.is_none(),
               has_weight_ih = !py::object(FCL_ATTR(operands, "weight_ih")).is_none();
    if (like.is_none()) like = FCL_ATTR(operands, "h_0");
    if (like.is_none()) like = FCL_ATTR(operands, "c_0");
    const DLTensor maps = describe(like, "input");
    const conv::AxisSizes map = conv::trailing_sizes(maps, 2 + has_input, "map");

    sizes_.has_geometry = has_weight_ih && !options.geometry.stride.empty();
    const conv::Geometry of_input =
        make_geometry(options.geometry, !sizes_.has_geometry, map, kernel);
    Index state_map[conv::kAxes];
    for (int axis = 0; axis < map.axes; ++axis)
      state_map[axis] = of_input.axis[conv::kAxes - map.axes + axis].output;
    croppings_[kInput].emplace(of_input);
    croppings_[kHidden].emplace(
        make_geometry(options.geometry, true, {state_map, map.axes}, kernel));
    taps_ = of_input.taps;
    sizes_.geometry = cropping(kHidden).geometry();
    sizes_.input_geometry = cropping(kInput).geometry();
    sizes_.cell = options.cell.cell;
    sizes_.steps = options.steps;
    sizes_.batch = at_least(1, maps.shape[has_input], "batch");
    sizes_.hidden_channels = at_least(1, weight_hh.shape[1], "hidden_channels");
    sizes_.save_memory = options.recompute;
  }

  void read_operands(py::handle operands) {
    const py::object input = FCL_ATTR(operands, "input");
    layer.weight[kHidden] =
        tensors_.view<const float>(FCL_ATTR(operands, "weight_hh"), "weight_hh",
                                   {gate_channels(), sizes_.hidden_channels, taps_});
    layer.weight[kInput] = tensors_.optional_view<const float>(
        FCL_ATTR(operands, "weight_ih"), "weight_ih", {gate_channels(), kAnySize, taps_});
    if (layer.weight[kInput].data) {
      sizes_.in_channels = at_least(1, layer.weight[kInput].size[1], "in_channels");
      layer.input = sequence<const float>(input, "input", sizes_.in_channels,
                                          sizes_.input_geometry.input_pixels);
      if (!layer.input.data) refuse("input", "a tensor", "None");
    } else {
      layer.convolved_input = sequence<const float>(input, "input", gate_channels(), pixels());
    }
    layer.bias =
        tensors_.optional_view<const float>(FCL_ATTR(operands, "bias"), "bias", {gate_channels()});
    layer.h_0 = state<const float>(FCL_ATTR(operands, "h_0"), "h_0");
    layer.c_0 = state<const float>(FCL_ATTR(operands, "c_0"), "c_0");
    layer.mask = tensors_.optional_view<const std::uint8_t>(FCL_ATTR(operands, "mask"), "mask",
                                                            {sizes_.steps, sizes_.batch});
    sizes_.has_mask = layer.mask.data != nullptr;

    const py::object parameter = FCL_ATTR(operands, "cell_parameter");
    if (rank_of(parameter, "cell_parameter") > 1) {
      const auto values =
          tensors_.view<const float>(parameter, "cell_parameter", {parameter_channels(), pixels()});
      layer.pixel_parameter = {values.data,
                               {sizes_.batch, values.size[0], values.size[1]},
                               {0, values.stride[0], values.stride[1]}};
    } else {
      layer.channel_parameter =
          tensors_.optional_view<const float>(parameter, "cell_parameter", {parameter_channels()});
    }
    // Expanded tensors can claim any size, and the kernels' own sizes are within this product.
    checked_product({sizes_.batch, std::max(pixels(), sizes_.input_geometry.input_pixels), taps_,
                     gate_channels() + sizes_.in_channels, 1 << 16});
  }

  const CellTraits& cell_;
  Sizes& sizes_ = layer.sizes;
  Index taps_ = 0;  // Before cropping.
  std::optional<conv::Cropping> croppings_[conv::kSources];
  Tensors tensors_;
};

py::object forward(const Options& options, py::handle operands, py::handle result_tensors,
                   py::handle saved_tensor, conv::KeptWeights* kept, Index threads, bool reports) {
  Call call(options, operands);
  const Results results = call.results(result_tensors, call.saved<float>(saved_tensor));
  conv::CallResources resources(threads, kept);
  Outcome outcome;
  {
    const py::gil_scoped_release unlocked;
    call.crop_weights(resources.workspace);
    outcome = active_kernels().forward(call.layer, results, resources);
  }
  if (results.saved) {
    std::fill_n(results.saved + call.saved_values(), kNoteFloats, 0.0f);
    std::memcpy(results.saved + call.saved_values(), &outcome.notes, sizeof outcome.notes);
  }
  return call.report(outcome, reports);
}

py::object backward(const Options& options, py::handle operands, py::handle saved_tensor,
                    py::handle grad_results, py::handle grad_operands, conv::KeptWeights* kept,
                    Index threads, bool reports, py::handle grad_sums, py::handle second_input) {
  Call call(options, operands);
  const ResultGradients incoming =
      call.incoming(grad_results, call.saved<const float>(saved_tensor));
  const Gradients whole = call.gradients(grad_operands, grad_sums, second_input);
  conv::CallResources resources(threads, kept);
  Outcome outcome;
  {
    const py::gil_scoped_release unlocked;
    call.crop_weights(resources.workspace);
    Gradients cropped = whole;
    for (const Source source : {kHidden, kInput}) {
      cropped.weight[source] =
          call.cropping(source).allocate_gradient(whole.weight[source], resources.workspace);
    }
    outcome = active_kernels().backward(call.layer, incoming, cropped, resources);
    for (const Source source : {kHidden, kInput})
      call.cropping(source).expand(cropped.weight[source], whole.weight[source]);
  }
  return call.report(outcome, reports);
}

}  // namespace

Options::Options(py::handle options)
    : steps(at_least(1, options.attr("steps").cast<Index>(), "steps")),
      cell(cell_options(options)),
      geometry(options),
      reverse(options.attr("reverse").cast<bool>()),
      recompute(options.attr("recompute").cast<bool>()) {}

const Kernels& active_kernels() {
#define FCL_ADDRESS(target) &target::rnn::kKernels,
  static const Kernels* const kernels[] = {FCL_FOR_EACH_TARGET(FCL_ADDRESS)};
#undef FCL_ADDRESS
  return *kernels[active_target()];
}

}  // namespace rnn

void bind_rnn(py::module_ module) {
  py::class_<rnn::Options>(module, "Options").def(py::init<py::handle>());
  module.attr("note_floats") = rnn::kNoteFloats;
  module.def("forward", rnn::forward);
  module.def("backward", rnn::backward);
  rnn::bind_gate_kernels(module);
}

}  // namespace fcl
