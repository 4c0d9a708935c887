import torch

from fastconvlstm.ops.extension import as_array


def test_an_array_shares_memory_and_leaves_the_storage_resizable():
    tensor = torch.zeros(3, 4, requires_grad=True)
    as_array(tensor.t()[1:])[0, 2] = 5
    assert tensor[2, 1] == 5
    assert tensor.untyped_storage().resizable()


def test_a_lazily_negated_tensor_gives_its_values():
    assert as_array(torch.tensor([2j]).conj().imag).tolist() == [-2]
