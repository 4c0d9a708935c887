"""ncnn as a peer. It has Winograd kernels for 3x3, and takes one sample a call.

One step is one graph, and the states stay in ncnn's packed layout from step to step.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.convlstm.case import Case
from bench.registry import Call

# Its fast kernels need whole vectors of channels, so the input is padded with zeros.
CHANNEL_MULTIPLE = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8

# A layer is its type, its inputs, its outputs and its parameters. 0=2 multiplies, and 0=0 adds.
GATES = [
    ("Slice", "sums", "i f g o", "-23300=4,-233,-233,-233,-233 1=0"),
    ("Sigmoid", "i", "input_gate", ""),
    ("TanH", "g", "candidate", ""),
    ("BinaryOp", "input_gate candidate", "added", "0=2"),
]
FORGETTING = [
    ("Input", "", "cell", ""),
    ("Sigmoid", "f", "forget_gate", ""),
    ("BinaryOp", "forget_gate cell", "kept", "0=2"),
    ("BinaryOp", "kept added", "total", "0=0"),
]
OUTPUTS = [
    ("Split", "total", "new_cell copy", ""),
    ("TanH", "copy", "squashed", ""),
    ("Sigmoid", "o", "output_gate", ""),
    ("BinaryOp", "output_gate squashed", "new_hidden", "0=2"),
]


def build(case: Case) -> Call:
    import ncnn

    padding = -case.in_channels % CHANNEL_MULTIPLE
    weight_ih, weight_hh, bias = (weight.detach() for weight in case.module().parameters())
    weight_ih = F.pad(weight_ih, (0, 0, 0, 0, 0, padding))
    first_step = _load(ncnn.Net(), weight_ih, bias, has_state=False)
    later_step = _load(ncnn.Net(), torch.cat([weight_ih, weight_hh], 1), bias, has_state=True)
    frames = case.frames().numpy()
    padded = ncnn.Mat(*case.size[::-1], case.in_channels + padding)
    padded.fill(0.0)
    frame = padded.numpy()[: case.in_channels]
    as_it_lies = 1  # The type of `extract` that keeps the packed layout.

    def run() -> list[Tensor]:
        outputs = np.empty((case.steps, case.batch, case.hidden_channels, *case.size), np.float32)
        for sample in range(case.batch):
            state: dict[str, Any] = {}
            for step in range(case.steps):
                frame[...] = frames[step, sample]
                with (later_step if state else first_step).create_extractor() as extractor:
                    for name, values in {"frame": padded, **state}.items():
                        extractor.input(name, values)
                    state = {
                        name: extractor.extract(f"new_{name}", as_it_lies)[1]
                        for name in ("hidden", "cell")
                    }
                    outputs[step, sample] = extractor.extract("new_hidden")[1].numpy()
        result = torch.from_numpy(outputs)
        return list(result) if case.interface == "cell" else [result]

    return run


def _load(net: Any, weight: Tensor, bias: Tensor, has_state: bool) -> Any:
    net.opt.num_threads = torch.get_num_threads()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    kernel = weight.shape[-1]
    convolution = f"0={len(weight)} 1={kernel} 4={kernel // 2} 5=1 6={weight.numel()}"
    layers = [("Input", "", "frame", "")]
    if has_state:
        layers += [("Input", "", "hidden", ""), ("Concat", "frame hidden", "joined", "0=0")]
    layers += [("Convolution", "joined" if has_state else "frame", "sums", convolution), *GATES]
    layers += [*(FORGETTING if has_state else [("Noop", "added", "total", "")]), *OUTPUTS]
    lines = [
        f"{kind} {index} {len(inputs.split())} {len(outputs.split())} {inputs} {outputs} {rest}"
        for index, (kind, inputs, outputs, rest) in enumerate(layers)
    ]
    blobs = sum(len(outputs.split()) for _, _, outputs, _ in layers)
    magic_number, float32_tag = "7767517", bytes(4)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "weights.bin"
        path.write_bytes(float32_tag + weight.numpy().tobytes() + bias.numpy().tobytes())
        text = "\n".join([magic_number, f"{len(layers)} {blobs}", *lines, ""])
        if net.load_param_mem(text) or net.load_model(str(path)):
            raise RuntimeError("ncnn could not load the step's graph")
    return net
