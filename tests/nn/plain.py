"""What a recurrent module should compute, one sample and one frame at a time, without the op."""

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


def step(module, suffix, frame, *states):
    weight_ih, weight_hh, bias = (
        getattr(module, name + suffix) for name in ("weight_ih", "weight_hh", "bias")
    )
    over_map = (-1,) + (1,) * (states[0].dim() - 1)
    sums = weight_hh.new_zeros(len(weight_hh), *states[0].shape[1:])
    if frame is not None:
        is_first = suffix in ("", "_l0", "_l0_reverse")
        geometry = (module.stride, module.padding, module.dilation) if is_first else ()
        sums = sums + convolve(frame, weight_ih, module.padding_mode, *geometry)
    if bias is not None:
        sums = sums + bias.view(over_map)
    gate, activation = (
        ACTIVATION_FUNCTIONS[n] for n in (module.gate_activation, module.activation)
    )
    from_hidden = convolve(states[0], weight_hh, module.padding_mode)

    if len(states) == 1:
        (hidden,), (r, z, _), n = states, gate(sums + from_hidden).chunk(3), sums.chunk(3)[2]
        if module.reset_after:
            bias_hn = getattr(module, "bias_hn" + suffix)
            n = n + r * (from_hidden.chunk(3)[2] + (0 if bias is None else bias_hn.view(over_map)))
        else:
            n = n + convolve(r * hidden, weight_hh.chunk(3)[2], module.padding_mode)
        return (torch.lerp(activation(n), hidden, z),)

    cell, peephole, sees = states[1], getattr(module, "weight_peephole" + suffix), (0, 0, 0)
    if peephole is not None:
        sees = (peephole.view(over_map) if peephole.dim() == 1 else peephole).chunk(3)
    i, f, g, o = (sums + from_hidden).chunk(4)
    cell = gate(f + sees[1] * cell) * cell + gate(i + sees[0] * cell) * activation(g)
    return gate(o + sees[2] * cell) * activation(cell), cell


def run_sample(module, frames, is_real, *starts):
    ends = []
    for layer in range(module.num_layers):
        directions = []
        for suffix in ("", "_reverse")[: 1 + module.bidirectional]:
            states = [start[len(ends)] for start in starts]
            outputs = [0 * states[0]] * len(frames)
            for time in range(len(frames))[:: -1 if suffix else 1]:
                if is_real[time]:
                    states = step(module, f"_l{layer}{suffix}", frames[time], *states)
                    outputs[time] = states[0]
            ends.append(states)
            directions.append(torch.stack(outputs))
        frames = torch.cat(directions, 1)
    last_layer = [states[0] for states in ends[-len(directions) :]]
    output = frames if module.return_sequences else torch.cat(last_layer)
    return output, *map(torch.stack, zip(*ends, strict=True))


def run(module, frames, mask, *starts):
    """Time first, whatever the module's `batch_first`. `frames` may be None."""
    samples = [
        run_sample(
            module,
            [None] * len(mask) if frames is None else frames[:, index],
            *(each[:, index] for each in (mask, *starts)),
        )
        for index in range(mask.shape[1])
    ]
    outputs, *ends = zip(*samples, strict=True)
    output = torch.stack(outputs, int(module.return_sequences))
    return output, tuple(torch.stack(states, 1) for states in ends)
