"""The inference runtimes as peers. Each gets the usual loop as an ONNX graph of fixed shapes."""

import os
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from bench.convlstm.case import Case
from bench.registry import Call

Run = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]


def build_onnx_runtime(case: Case) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # A benchmark has no business on the network.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, as by default, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_model(case), options, ["CPUExecutionProvider"])
    return _as_call(case, lambda inputs: session.run(None, inputs))


def build_openvino(case: Case) -> Call:
    # Importing OpenVINO reports home, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the other contenders run on.
    }
    model = core.compile_model(core.read_model(_model(case)), "CPU", settings)
    request = model.create_infer_request()
    # The next run overwrites shared outputs, so a cell's must be copied.
    share = case.interface != "cell"
    return _as_call(
        case,
        lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=share).to_tuple(),
    )


def _as_call(case: Case, run: Run) -> Call:
    frames = case.frames().numpy()
    zeros = np.zeros((case.batch, case.hidden_channels, *case.size), np.float32)

    def run_sequence() -> list[Tensor]:
        output, _ = run({"frames": frames, "hidden": zeros, "cell": zeros})
        return [torch.from_numpy(output)]

    def run_steps() -> list[Tensor]:
        outputs, hidden, cell = [], zeros, zeros
        for frame in frames:
            output, cell = run({"frames": frame[None], "hidden": hidden, "cell": cell})
            hidden = output[0]
            outputs.append(torch.from_numpy(hidden))
        return outputs

    return run_steps if case.interface == "cell" else run_sequence


def _model(case: Case) -> bytes:
    """The whole sequence unrolled, or one step of it for a cell."""
    from onnx import NodeProto, TensorProto, helper, numpy_helper

    steps = 1 if case.interface == "cell" else case.steps
    weight, bias = case.joined_weights()
    constants = {"weight": weight.numpy(), "bias": bias.numpy(), "time_axis": np.array([0])}
    nodes: list[NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"value_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    hidden, cell, outputs = "hidden", "cell", []
    for step in range(steps):
        constants[f"step_{step}"] = np.array(step)
        joined = add("Concat", add("Gather", "frames", f"step_{step}"), hidden, axis=1)
        sums = add("Conv", joined, "weight", "bias", pads=[case.kernel // 2] * 2 * len(case.size))
        gates = [f"{gate}_{step}" for gate in "ifgo"]
        nodes.append(helper.make_node("Split", [sums], gates, axis=1))
        input_gate, forget_gate, candidate, output_gate = gates
        kept = add("Mul", add("Sigmoid", forget_gate), cell)
        cell = add("Add", kept, add("Mul", add("Sigmoid", input_gate), add("Tanh", candidate)))
        hidden = add("Mul", add("Sigmoid", output_gate), add("Tanh", cell))
        outputs.append(add("Unsqueeze", hidden, "time_axis"))
    output = add("Concat", *outputs, axis=0)

    state = (case.batch, case.hidden_channels, *case.size)
    frames = (steps, case.batch, case.in_channels, *case.size)
    shapes = {
        "frames": frames,
        "hidden": state,
        "cell": state,
        output: (steps, *state),
        cell: state,
    }
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name]) for name in shapes]
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "conv_lstm", ends[:3], ends[3:], initializers)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()
