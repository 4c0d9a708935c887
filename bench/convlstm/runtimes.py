"""ONNX Runtime and OpenVINO as peers. Each gets the usual loop as ONNX graphs of fixed shapes."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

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

    def load(model: bytes) -> Run:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)

    return _as_call(case, load)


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
    # The next run overwrites shared outputs, so a cell's must be copied.
    sharing = {"share_inputs": True, "share_outputs": case.interface != "cell"}

    def load(model: bytes) -> Run:
        request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
        return lambda inputs: request.infer(inputs, **sharing).to_tuple()

    return _as_call(case, load)


def _as_call(case: Case, load: Callable[[bytes], Run]) -> Call:
    frames = case.frames().numpy()
    if case.interface != "cell":
        run = load(_model(case, case.steps, has_state=False))
        return lambda: [torch.from_numpy(run({"frames": frames})[0])]
    first_step, later_step = (load(_model(case, 1, has_state)) for has_state in (False, True))

    def run_steps() -> list[Tensor]:
        outputs = []
        state: dict[str, np.ndarray] = {}
        for frame in frames:
            output, cell = (later_step if state else first_step)({"frames": frame[None], **state})
            state = {"hidden": output[0], "cell": cell}
            outputs.append(torch.from_numpy(output[0]))
        return outputs

    return run_steps


def _model(case: Case, steps: int, has_state: bool) -> bytes:
    """Some steps, unrolled. Without a first state, the first step convolves only the input."""
    from onnx import NodeProto, TensorProto, helper, numpy_helper

    weight, bias = (tensor.numpy() for tensor in case.joined_weights())
    constants = {"weight": weight, "weight_ih": weight[:, : case.in_channels], "bias": bias}
    constants["time_axis"] = np.array([0])
    nodes: list[NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"value_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    hidden, cell, outputs = "hidden", "cell", []
    for step in range(steps):
        constants[f"step_{step}"] = np.array(step)
        frame, is_from_zero = add("Gather", "frames", f"step_{step}"), not (step or has_state)
        operands = (
            (frame, "weight_ih")
            if is_from_zero
            else (add("Concat", frame, hidden, axis=1), "weight")
        )
        sums = add("Conv", *operands, "bias", pads=[case.kernel // 2] * 2 * len(case.size))
        gates = [f"{gate}_{step}" for gate in "ifgo"]
        nodes.append(helper.make_node("Split", [sums], gates, axis=1))
        input_gate, forget_gate, candidate, output_gate = gates
        added = add("Mul", add("Sigmoid", input_gate), add("Tanh", candidate))
        if not is_from_zero:
            added = add("Add", added, add("Mul", add("Sigmoid", forget_gate), cell))
        cell = added
        hidden = add("Mul", add("Sigmoid", output_gate), add("Tanh", cell))
        outputs.append(add("Unsqueeze", hidden, "time_axis"))
    output = add("Concat", *outputs, axis=0)

    def describe(shapes: dict[str, tuple[int, ...]]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name]) for name in shapes
        ]

    state = (case.batch, case.hidden_channels, *case.size)
    inputs = {"frames": (steps, case.batch, case.in_channels, *case.size)}
    inputs |= {"hidden": state, "cell": state} if has_state else {}
    results = {output: (steps, *state), cell: state}
    used = {name for node in nodes for name in node.input} & constants.keys()
    initializers = [numpy_helper.from_array(constants[name], name) for name in used]
    graph = helper.make_graph(nodes, "conv_lstm", describe(inputs), describe(results), initializers)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()
