import re

import pytest
import torch
from torch import nn

import fastconvlstm
from fastconvlstm.functional import conv2d
from fastconvlstm.ops.conv.reference import convolve
from tests.agreement import assert_same, with_gradients


@pytest.mark.parametrize("stride", [(1, 2), (2, 2), (3, 2)])
@pytest.mark.parametrize(
    "run",
    [
        lambda module, x: module(x),
        lambda module, x: conv2d(x, module.weight, stride=list(module.stride)),
        lambda module, x: convolve(x, module.weight, [(0, 0), (0, 0)], "zeros", module.stride),
    ],
    ids=["module", "function", "reference"],
)
def test_a_strided_pointwise_kernel_on_few_channels_last(run, stride):
    """Torch's own backward pass corrupts the heap here."""
    for channels in (2, 4, 7, 8, 17):
        module = fastconvlstm.optimize(nn.Conv2d(channels, 12, 1, stride, bias=False))
        frames = torch.randn(8, 24, 24, channels).movedim(-1, 1).requires_grad_()
        sampled = frames[..., :: stride[0], :: stride[1]]
        expected = torch.einsum("bchw,oc->bohw", sampled, module.weight[:, :, 0, 0])
        expected = with_gradients(expected, frames, module)
        for _ in range(2):  # A module remembers its choices.
            output = run(module, frames)
            assert output.is_contiguous(memory_format=torch.channels_last)
            assert_same(with_gradients(output, frames, module), expected)


@pytest.mark.parametrize("wrong", [{"stride": 0}, {"padding": -1}, {"padding": "same"}])
def test_a_strided_pointwise_kernel_with_wrong_arguments_gets_torchs_error(wrong):
    frames, weight, arguments = (
        torch.randn(2, 4, 8, 8),
        torch.randn(3, 4, 1, 1),
        {"stride": 2} | wrong,
    )
    with pytest.raises(RuntimeError) as expected:
        nn.functional.conv2d(frames, weight, **arguments)
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        conv2d(frames, weight, **arguments)
