"""What a ConvLSTM module should compute, one sample and one frame at a time, without the op."""

import math

import torch
import torch.nn.functional as F

from fastconvlstm.ops.rnn.reference import ACTIVATION_FUNCTIONS


def convolve(frame, weight, mode, stride=1, padding="same", dilation=1):
    axes, sides = weight.dim() - 2, []
    stride, padding, dilation = (
        value if isinstance(value, tuple) else (value,) * axes
        for value in (stride, 0 if padding == "valid" else padding, dilation)
    )
    for axis in reversed(range(axes)):
        size, reach = frame.shape[1 + axis], dilation[axis] * (weight.shape[2 + axis] - 1) + 1
        needed = max((math.ceil(size / stride[axis]) - 1) * stride[axis] + reach - size, 0)
        total = needed if padding[axis] == "same" else 2 * padding[axis]
        sides += [total // 2, total - total // 2]
    padded = F.pad(frame[None], sides, "constant" if mode == "zeros" else mode)
    return getattr(F, f"conv{axes}d")(padded, weight, stride=stride, dilation=dilation)[0]


def step(module, suffix, frame, hidden, cell):
    weight_ih, weight_hh, bias, peephole = (
        getattr(module, name + suffix)
        for name in ("weight_ih", "weight_hh", "bias", "weight_peephole")
    )
    over_map = (-1,) + (1,) * (hidden.dim() - 1)
    sums = convolve(hidden, weight_hh, module.padding_mode)
    if frame is not None:
        is_first = suffix in ("", "_l0", "_l0_reverse")
        geometry = (module.stride, module.padding, module.dilation) if is_first else ()
        sums = sums + convolve(frame, weight_ih, module.padding_mode, *geometry)
    if bias is not None:
        sums = sums + bias.view(over_map)
    sees = (0, 0, 0)
    if peephole is not None:
        sees = (peephole.view(over_map) if peephole.dim() == 1 else peephole).chunk(3)
    i, f, g, o = sums.chunk(4)
    gate, activation = (
        ACTIVATION_FUNCTIONS[n] for n in (module.gate_activation, module.activation)
    )
    cell = gate(f + sees[1] * cell) * cell + gate(i + sees[0] * cell) * activation(g)
    return gate(o + sees[2] * cell) * activation(cell), cell


def run_sample(module, frames, is_real, h_0, c_0):
    hiddens, cells = [], []
    for layer in range(module.num_layers):
        directions = []
        for suffix in ("", "_reverse")[: 1 + module.bidirectional]:
            hidden, cell = h_0[len(hiddens)], c_0[len(cells)]
            outputs = [0 * hidden] * len(frames)
            for time in range(len(frames))[:: -1 if suffix else 1]:
                if is_real[time]:
                    hidden, cell = step(module, f"_l{layer}{suffix}", frames[time], hidden, cell)
                    outputs[time] = hidden
            hiddens.append(hidden)
            cells.append(cell)
            directions.append(torch.stack(outputs))
        frames = torch.cat(directions, 1)
    output = frames if module.return_sequences else torch.cat(hiddens[-len(directions) :])
    return output, torch.stack(hiddens), torch.stack(cells)


def run(module, frames, mask, h_0, c_0):
    """Time first, whatever the module's `batch_first`. `frames` may be None."""
    samples = [
        run_sample(
            module,
            [None] * len(mask) if frames is None else frames[:, index],
            *(each[:, index] for each in (mask, h_0, c_0)),
        )
        for index in range(mask.shape[1])
    ]
    outputs, hiddens, cells = zip(*samples, strict=True)
    output = torch.stack(outputs, int(module.return_sequences))
    return output, (torch.stack(hiddens, 1), torch.stack(cells, 1))
