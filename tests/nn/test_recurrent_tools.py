"""The recurrent layers under tools that look inside a model."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import fastconvlstm
from fastconvlstm import ConvGRU, ConvGRUCell, ConvLSTM, ConvLSTMCell, compat
from fastconvlstm.ops.rnn import cpu
from tests.agreement import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")

LAYERS = {
    "conv_lstm": lambda **options: ConvLSTM(3, 5, peephole=True, **options),
    "conv_gru": lambda **options: ConvGRU(3, 5, reset_after=True, **options),
}


@pytest.mark.parametrize("op", LAYERS)
def test_explain_names_the_cell_and_the_kernels(op):
    with fastconvlstm.explain() as routes:
        LAYERS[op](stride=2)(torch.randn(3, 2, 3, 6, 7))[0].sum().backward()
    assert [route[:3] for route in routes] == [(op, "forward", "cpu"), (op, "backward", "cpu")]


@pytest.mark.parametrize("kind", [ConvLSTM, ConvGRU])
@pytest.mark.parametrize("frozen", [(), ("weight_ih_l0", "weight_hh_l1")])
def test_flops_are_those_of_the_plain_convolutions(kind, frozen):
    layer, frames = kind(3, 5, (3, 2), 2, stride=2), torch.randn(3, 2, 3, 6, 7)
    state = layer(frames)[1]
    state = tree_map(lambda each: each.detach().requires_grad_(), state)
    for name in frozen:
        getattr(layer, name).requires_grad_(False)
    counts = []
    for backend in ("cpu", "reference"):
        with fastconvlstm.backend(backend), FlopCounterMode(display=False) as counter:
            layer(frames, state)[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "make_cell",
    [ConvLSTMCell, ConvGRUCell, lambda *sizes: fastconvlstm.optimize(compat.ConvLSTMCell(*sizes))],
)
def test_a_cell_gets_the_same_slot_for_its_weights_at_each_step(make_cell, monkeypatch):
    slots, forward = [], cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda *call: slots.append(call[-1]) or forward(*call))
    cell, state = make_cell(3, 5, 3), None
    with fastconvlstm.cached_weights():
        for frame in torch.randn(3, 2, 3, 6, 7):
            state = cell(frame, state)
    assert slots[0] is slots[1] is slots[2] is not None


@pytest.mark.parametrize("op", LAYERS)
def test_a_layer_made_on_the_meta_device_starts_like_any_other(op):
    with torch.device("meta"):
        layer = LAYERS[op](num_layers=2, bidirectional=True)
    torch.manual_seed(1)
    layer.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(1)
    expected = LAYERS[op](num_layers=2, bidirectional=True)
    assert_same(layer.state_dict(), expected.state_dict(), 0)


def test_from_pretrained_keeps_what_it_loads_and_starts_the_rest(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, num_layers=1):
            super().__init__(config)
            self.layer = LAYERS["conv_lstm"](num_layers=num_layers)
            self.post_init()

        def _init_weights(self, module):
            if isinstance(module, ConvLSTM):
                module.reset_parameters()

    saved = Model(transformers.PretrainedConfig())
    for parameter in saved.parameters():
        parameter.detach().normal_()
    saved.save_pretrained(tmp_path)
    deeper = Model.from_pretrained(tmp_path, 2).layer
    assert_same(list(deeper.parameters())[:4], list(saved.parameters()), 0)
    assert deeper.bias_l1.tolist() == [0] * 5 + [1] * 5 + [0] * 10
    assert deeper.weight_hh_l1.abs().max().item() == pytest.approx((6 / 225) ** 0.5, rel=0.05)


def test_lengths_masks_and_packing_never_read_a_device_tensor():
    """A meta tensor has no values, so a read that would stall a GPU raises here."""
    layer, frames = ConvGRU(3, 5, device="meta"), torch.empty(4, 2, 3, 6, 7, device="meta")
    for lengths in ([2, 4], torch.tensor([2, 4]), torch.tensor([2, 4], device="meta")):
        assert layer(frames, lengths=lengths)[0].is_meta
    assert layer(frames, mask=torch.ones(4, 2, dtype=torch.bool))[0].is_meta
    packed = pack_padded_sequence(torch.zeros(frames.shape), [2, 4], enforce_sorted=False)
    assert layer(packed.to("meta"))[0].data.shape == (6, 5, 6, 7)


def gradients_by_sample(loss, module, clips):
    by_sample = [torch.autograd.grad(loss(clip[None]), module.parameters()) for clip in clips]
    return [torch.stack(each) for each in zip(*by_sample, strict=True)]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("wrapper", ["GradSampleModule", "GradSampleModuleExpandedWeights"])
def test_opacus_works_on_the_drop_in_and_says_why_not_on_the_layers(wrapper):
    wrap = getattr(pytest.importorskip("opacus.grad_sample"), wrapper)
    model, clips = compat.ConvLSTM(1, 2, 3, 1, batch_first=True), torch.randn(2, 3, 1, 6, 6)
    expected = gradients_by_sample(lambda clip: model(clip)[0][0].sum(), model, clips)
    wrap(model, loss_reduction="sum")(clips)[0][0].sum().backward()
    assert_same([each.grad_sample for each in model.parameters()], expected)

    for module, input in ((ConvLSTM(1, 2), clips), (ConvGRUCell(1, 2), clips[0])):
        with pytest.raises(
            NotImplementedError, match=r'^Opacus cannot .* grad_sample_mode="no_op"'
        ):
            wrap(module)(input)
