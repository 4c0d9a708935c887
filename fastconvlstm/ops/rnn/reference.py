"""The definition of the op in plain PyTorch: the oracle, and the back end of last resort."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.ops.conv.reference import convolve, pad, same_margins
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.cells.cell import States, Step
from fastconvlstm.ops.rnn.problem import Operands, Options, Results
from fastconvlstm.ops.torch_internals import flat_scan, is_exporting

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    # Not F.hardsigmoid, which has no second derivative and a slope rounded to float32.
    "hard_sigmoid": lambda x: F.hardtanh(x / 6 + 0.5, 0.0, 1.0),
    "hard_sigmoid_keras2": lambda x: F.hardtanh(x / 5 + 0.5, 0.0, 1.0),
    "identity": lambda x: x,
}


def _reorder_gates(tensor: Tensor, order: str, new_order: str, axis: int = 0) -> Tensor:
    if order == new_order:
        return tensor
    gates = tensor.chunk(len(order), axis)
    return torch.cat([gates[order.index(gate)] for gate in new_order], axis)


def conv_rnn(operands: Operands, options: Options) -> Results:
    operands = _prepare(operands, options)
    is_open_ended = isinstance(options.steps, torch.SymInt) and (
        is_exporting() or torch.onnx.is_in_onnx_export()
    )
    if is_open_ended and torch.onnx.is_in_onnx_export():  # Which fails on a scan with gradients.
        operands = Operands._make(each if each is None else each.detach() for each in operands)
    run = _scan if is_open_ended else _loop
    (*others, last), output = run(operands, options, _first_states(operands, options))
    # A copy, since autograd may have saved the last state and users may change it in place.
    ends = [state.to(options.dtype) for state in others] + [last.to(options.state_dtype, copy=True)]
    return Results(output, *(state.contiguous() for state in ends))


def _loop(operands: Operands, options: Options, states: States) -> tuple[States, Tensor | None]:
    frames = None if operands.input is None else operands.input.unbind(0)
    outputs = []
    for step in reversed(range(options.steps)) if options.reverse else range(options.steps):
        frame = None if frames is None else frames[step]
        is_real = None if operands.mask is None else operands.mask[step]
        states, output = _advance(operands._replace(input=frame, mask=is_real), options, states)
        if options.return_sequences:
            outputs.append(output)
    if not options.return_sequences:
        return states, None
    in_order = outputs[::-1] if options.reverse else outputs
    sequence = torch.stack(in_order, int(options.batch_major)).contiguous()
    return states, sequence.transpose(0, 1) if options.batch_major else sequence


def _scan(operands: Operands, options: Options, states: States) -> tuple[States, Tensor | None]:
    """`_loop` as one op, which leaves an exported graph's number of steps open."""
    present = operands._replace(h_0=None, c_0=None)._asdict()
    constants = {name: each for name, each in present.items() if each is not None}
    sequences = {name: constants.pop(name) for name in ("input", "mask") if name in constants}
    names, count = [*sequences, *constants], len(states)
    in_order = [each.flip(0) if options.reverse else each for each in sequences.values()]

    def step(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(names, tensors[-len(names) :], strict=True))
        one_step = Operands._make(given.get(name) for name in Operands._fields)
        ends, output = _advance(one_step, options, tensors[:count])
        # Scan wants results that share no memory, and states that keep their strides.
        results = (*ends, output) if options.return_sequences else ends
        return [each.clone(memory_format=torch.contiguous_format) for each in results]

    results = flat_scan(
        step,
        [state.clone(memory_format=torch.contiguous_format) for state in states],
        in_order or [torch.arange(options.steps, device=operands.weight_hh.device)],
        tuple(constants.values()),
    )
    if not options.return_sequences:
        return tuple(results), None
    output = results[count].flip(0) if options.reverse else results[count]
    if options.batch_major:
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
    return tuple(results[:count]), output


def _prepare(operands: Operands, options: Options) -> Operands:
    """Puts the gates in the cell's own order, and shapes the small operands to broadcast."""
    input, weight_ih, weight_hh, bias, parameter, h_0, c_0, mask = operands
    orders = options.gate_order, CELLS[options.cell].gates
    over_map = (1,) * (weight_hh.dim() - 2)
    if weight_ih is not None:
        weight_ih = _reorder_gates(weight_ih, *orders).to(options.dtype)
    elif input is not None:
        input = _reorder_gates(input, *orders, axis=2)
    weight_hh = _reorder_gates(weight_hh, *orders).to(options.dtype)
    bias = (
        weight_hh.new_zeros(weight_hh.shape[0]) if bias is None else _reorder_gates(bias, *orders)
    )
    bias = bias.to(options.accumulator_dtype()).reshape(1, -1, *over_map)
    if parameter is not None and parameter.dim() == 1:
        parameter = parameter.reshape(-1, *over_map)
    if mask is not None:
        mask = mask.reshape(*mask.shape, 1, *over_map)
    return Operands(input, weight_ih, weight_hh, bias, parameter, h_0, c_0, mask)


def _first_states(operands: Operands, options: Options) -> States:
    given = (operands.h_0, operands.c_0)[: len(CELLS[options.cell].states)]
    shape, like = operands.state_shape(options), operands.weight_hh
    states = [like.new_zeros(shape) if state is None else state for state in given]
    return tuple(state.to(options.accumulator_dtype()) for state in states)


def _advance(one_step: Operands, options: Options, states: States) -> tuple[States, Tensor]:
    """Gives the new states and the output. The input and the mask have no time axis here."""
    cell, weight_hh, from_input = CELLS[options.cell], one_step.weight_hh, one_step.bias
    frame, is_real = one_step.input, one_step.mask
    assert from_input is not None
    if frame is not None:
        frame = frame if is_real is None else torch.where(is_real, frame, 0)
        from_input = from_input + _convolve_input(one_step.weight_ih, options, frame)
    stage_rows = [len(stage) * weight_hh.shape[1] for stage in cell.stages]
    step = Step(
        from_input,
        [functools.partial(_convolve, weight, options) for weight in weight_hh.split(stage_rows)],
        one_step.cell_parameter,
        ACTIVATION_FUNCTIONS[options.activation],
        ACTIVATION_FUNCTIONS[options.gate_activation],
    )
    new_states = cell.step(step, states)
    output = new_states[0].to(options.dtype)
    if is_real is None:
        return new_states, output
    kept = [torch.where(is_real, new, old) for new, old in zip(new_states, states, strict=True)]
    return tuple(kept), torch.where(is_real, output, 0)


def _convolve(weight: Tensor, options: Options, maps: Tensor) -> Tensor:
    margins = same_margins(weight.shape[2:])
    sums = convolve(maps.to(options.dtype), weight, margins, options.padding_mode)
    return sums.to(options.accumulator_dtype())


def _convolve_input(weight_ih: Tensor | None, options: Options, frame: Tensor) -> Tensor:
    frame = frame.to(options.dtype)
    if weight_ih is None:
        return frame
    if not options.has_geometry():
        return _convolve(weight_ih, options, frame)
    margins = list(zip(options.padding_before, options.padding_after, strict=True))
    if any(isinstance(size, torch.SymInt) for size in options.padding_after):
        # "same" with a stride depends on the map's size, which a convolution's own padding cannot.
        frame, margins = pad(frame, margins, options.padding_mode), [(0, 0)] * len(margins)
    return convolve(
        frame, weight_ih, margins, options.padding_mode, options.stride, options.dilation
    )
