import torch

from fastconvlstm.ops.conv.reference import convolve


def test_a_pointwise_kernel_with_unequal_strides_on_channels_last_input():
    for channels in (2, 3, 7, 8, 17):
        frames = torch.randn(4, 9, 14, channels).movedim(-1, 1).requires_grad_()
        weight = torch.randn(12, channels, 1, 1, requires_grad=True)
        output = convolve(frames, weight, [(0, 0), (0, 0)], "zeros", (1, 2))
        expected = torch.einsum("bchw,oc->bohw", frames[..., ::2], weight[:, :, 0, 0])
        found, wanted = (
            (each, torch.autograd.grad(each.square().mean(), (frames, weight)))
            for each in (output, expected)
        )
        torch.testing.assert_close(found, wanted)
