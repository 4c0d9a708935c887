import numpy as np
import pytest
import torch

from fastconvlstm.ops.extension import as_array, native


def test_an_array_shares_memory_and_leaves_the_storage_resizable():
    tensor = torch.zeros(3, 4, requires_grad=True)
    as_array(tensor.t()[1:])[0, 2] = 5
    assert tensor[2, 1] == 5
    assert tensor.untyped_storage().resizable()


def test_a_lazily_negated_tensor_gives_its_values():
    assert as_array(torch.tensor([2j]).conj().imag).tolist() == [-2]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int64, torch.half, torch.double])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_an_array_outlives_its_tensor_and_has_its_dtype(dtype, shape):
    values = (5 * torch.rand(shape)).to(dtype)
    np.testing.assert_array_equal(as_array(values.clone()), values.numpy(), strict=True)


def test_axes_are_merged_in_place_where_strides_allow():
    tensor = torch.randn(2, 3, 4, 5)
    assert np.shares_memory(as_array(tensor[:, 1:], 2), as_array(tensor))
    assert as_array(tensor[..., 1:], 2).tolist() == tensor[..., 1:].flatten(2).tolist()
    assert as_array(tensor, 4).shape == (2, 3, 4, 5, 1)


def test_a_misaligned_tensor_is_copied():
    tensor = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1).fill_(3)
    assert as_array(tensor).flags.aligned
    assert as_array(tensor).tolist() == [3, 3]


def test_what_cannot_be_viewed_is_refused():
    with pytest.raises(TypeError, match="expected a real dtype"):
        as_array(torch.ones(2, dtype=torch.bfloat16))
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"storage|allocated"):
        as_array(freed)
    with pytest.raises(ValueError, match="PyCapsule"):
        native.as_array(None, -1)
