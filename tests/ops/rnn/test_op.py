"""What the op promises on every back end. Each back end's own tests go through its algorithms."""

import pytest
import torch

from fastconvlstm.ops.rnn import cpu, op
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import Gradients, Operands
from fastconvlstm.ops.schema import from_returned
from tests.agreement import assert_same, random_loss, with_gradients
from tests.ops.rnn.cases import Case, check_case, evaluate, make_call, random_case

OP = torch.ops.fastconvlstm.conv_rnn.default
FORWARD = torch.ops.fastconvlstm.conv_rnn_forward.default
BACKWARD = torch.ops.fastconvlstm.conv_rnn_backward.default

kernels_only = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)


def tensors_of(operands):
    return [tensor for tensor in operands if tensor is not None and tensor.requires_grad]


@pytest.mark.parametrize("seed", range(150))
def test_random_calls_on_the_cpu(seed):
    check_case(random_case(seed), "cpu")


@pytest.mark.parametrize("backend", ["reference", "triton"], indirect=True)
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_elsewhere(seed, backend, device):
    check_case(random_case(seed, steps=1 + seed), backend, device)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.float64, False),
        (torch.float16, False),
        (torch.bfloat16, False),
        (torch.bfloat16, True),
    ],
)
def test_other_dtypes_on_the_cpu(seed, dtype, autocast):
    check_case(random_case(seed, dtype=dtype, autocast=autocast), "cpu")


@pytest.mark.parametrize("recompute", [False, True])
def test_an_empty_batch_gives_zero_gradients(backend, device, recompute):
    check_case(Case(batch=0, steps=5, mask=True, recompute=recompute), backend, device)


@kernels_only
@pytest.mark.parametrize(
    "case",
    [
        Case(steps=1, batch=1, map_size=(3,), kernel_size=(1,)),
        pytest.param(
            Case(steps=5, peephole="channel", mask=True, batch_major=True, recompute=True),
            marks=pytest.mark.too_slow_to_interpret,
        ),
        pytest.param(
            Case(input=None, h_0=False, frozen=("weight_hh",)),
            marks=pytest.mark.too_slow_to_interpret,
        ),
    ],
)
def test_opcheck(case, backend, device):
    operands, options = make_call(case, backend, device)
    if operands.input is not None:
        operands.input.detach().nan_to_num_()  # The checks hold that NaN differs from itself.
    torch.library.opcheck(OP, (*operands, *options, ""))

    operands = Operands(*(None if each is None else each.detach() for each in operands))
    torch.library.opcheck(FORWARD, (*operands, *options, True, ""))
    *incoming, gates, cells, hiddens = from_returned(FORWARD(*operands, *options, True, ""))
    rest = (gates, cells, hiddens, *incoming, [True] * 7, "")
    torch.library.opcheck(BACKWARD, (*operands, *options, *rest))


@pytest.mark.too_slow_to_interpret
@kernels_only
@pytest.mark.parametrize("cell", CELLS)
def test_the_registered_op_matches_the_direct_call(backend, device, cell):
    operands, options = make_call(Case(steps=2, cell=cell), backend, device)
    found = [from_returned(OP(*operands, *options, "")), op.conv_rnn(operands, options)]
    found = [[each for each in results if each is not None] for results in found]
    assert_same(*(with_gradients(results, tensors_of(operands)) for results in found), 1e-6)


@pytest.mark.parametrize(
    "recompute", [False, pytest.param(True, marks=pytest.mark.too_slow_to_interpret)]
)
def test_a_retained_graph_gives_the_same_gradients_again(backend, device, recompute):
    operands, options = make_call(
        Case(steps=5 if recompute else 2, recompute=recompute), backend, device
    )
    loss = random_loss(op.conv_rnn(operands, options))
    first = torch.autograd.grad(loss, tensors_of(operands), retain_graph=True)
    assert_same(torch.autograd.grad(loss, tensors_of(operands)), first, 1e-6)


def test_expanded_operands_and_gradients(backend, device):
    operands, options = make_call(Case(steps=2), backend, device)
    frame, state = (each[:1].detach().requires_grad_() for each in (operands.input, operands.h_0))
    found = []
    for name in (backend, "reference"):
        shared = state.expand_as(operands.h_0)
        call = operands._replace(input=frame.expand_as(operands.input), h_0=shared, c_0=shared)
        loss = sum(result.sum() for result in op.conv_rnn(call, options._replace(backend=name)))
        found.append(torch.autograd.grad(loss, (frame, state, operands.weight_hh)))
    assert_same(*found)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter.
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_sample(backend, device, value):
    operands, options = make_call(Case(steps=2), backend, device)
    incoming = {"h_n": torch.ones_like(operands.h_0)}
    clean = evaluate(operands, options, incoming)
    operands.input.detach()[0, 1, :, 2, 3] = value
    spoilt = evaluate(operands, options, incoming)
    assert not spoilt["h_n"][1].isfinite().all()
    for name in ("output", "grad_input", "h_n", "c_n", "grad_h_0", "grad_c_0"):
        assert_same(spoilt[name].select(-4, 0), clean[name].select(-4, 0))


@pytest.mark.parametrize("wanted", Gradients._fields)
def test_only_wanted_gradients_are_asked_for(wanted, monkeypatch):
    calls, backward = [], cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda *call: calls.append(call) or backward(*call))
    frozen = tuple(name for name in Gradients._fields if name != wanted)
    check_case(Case(peephole="position", frozen=frozen), "cpu")
    ((*_, gradients, _),) = calls
    assert [name for name, each in gradients._asdict().items() if each is not None] == [wanted]


def test_a_weight_changed_between_the_passes_is_an_error():
    operands, options = make_call(Case(), "cpu")
    results = op.conv_rnn(operands, options)
    operands.weight_hh.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results.h_n.sum().backward()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input", torch.zeros(4, 2, 2, 6, 7), "input: expected 3 channels, got 2"),
        ("input", torch.zeros(4, 2, 3, 6), "input: expected 5 axes, got 4"),
        ("input", torch.zeros(4, 2, 3, 0, 7), "input: expected a map of at least 1"),
        ("input", None, "weight_ih: expected None"),
        ("weight_ih", torch.zeros(20, 3, 5, 5), r"weight_ih: expected shape \(20, 3, 3, 3\)"),
        ("weight_hh", torch.zeros(20, 4, 3, 3), r"weight_hh: expected .* got \(20, 4, 3, 3\)"),
        ("bias", torch.zeros(5), r"bias: expected shape \(20,\)"),
        ("bias", torch.zeros(20, dtype=torch.int32), "bias: expected dtype .* got torch.int32"),
        ("bias", torch.zeros(20, device="meta"), "bias: expected a tensor on cpu"),
        ("cell_parameter", torch.zeros(15, 7, 6), r"peephole: expected shape \(15, 6, 7\)"),
        ("h_0", torch.zeros(1, 5, 6, 7), r"h_0: expected shape \(2, 5, 6, 7\)"),
        ("c_0", torch.zeros(2, 5, 7, 6), r"c_0: expected shape \(2, 5, 6, 7\)"),
        ("mask", torch.ones(2, 4, dtype=torch.bool), r"mask: expected shape \(4, 2\)"),
        ("mask", torch.ones(4, 2), "mask: expected dtype torch.bool"),
        ("backend", "fast", "backend: expected one of .* got 'fast'"),
        ("steps", 5, "steps: expected the input's 4, got 5"),
        ("steps", 0, "steps: expected at least 1, got 0"),
        ("dtype", torch.int64, "dtype: expected floating dtypes"),
        ("cell", "rnn", "cell: expected one of .* got 'rnn'"),
        ("stride", (2,), r"stride: expected 2 ints, got \(2,\)"),
        ("padding_after", (1, 1), r"padding_after: expected 0 ints, got \(1, 1\)"),
        ("activation", "gelu", "activation: expected one of .* got 'gelu'"),
        ("gate_order", "iigo", "gate_order: expected an order of 'ifgo', got 'iigo'"),
        ("padding_mode", "edge", "padding_mode: expected one of .* got 'edge'"),
    ],
)
def test_wrong_arguments_are_named(name, value, message):
    operands, options = make_call(Case(), "cpu")
    op.conv_rnn(operands, options)  # A call that passed must not vouch for a similar one.
    if name in Operands._fields:
        operands = operands._replace(**{name: value})
    else:
        options = options._replace(**{name: value})
    with pytest.raises((TypeError, ValueError), match=message):
        op.conv_rnn(operands, options)
    with pytest.raises((TypeError, ValueError), match=message):
        FORWARD(*operands, *options, True, "")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [4, 5, 8, 9, 12, 13, 16, 22])
def test_recomputing_over_any_number_of_spans(steps, reverse):
    cell = list(CELLS)[steps % len(CELLS)]
    check_case(Case(cell=cell, steps=steps, reverse=reverse, mask=True, recompute=True), "cpu")
