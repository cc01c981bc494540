import pytest

import opweave as torch
from opweave.autograd import Variable


def test_a_variable_is_a_new_leaf_on_the_same_memory():
    data = torch.ones(2, requires_grad=True) * 2
    leaf = Variable(data, requires_grad=True)
    assert (type(leaf), leaf.is_leaf, leaf.data_ptr()) == (torch.Tensor, True, data.data_ptr())
    assert not Variable(data).requires_grad
    assert isinstance(data, Variable)
    with pytest.raises(TypeError, match="list"):
        Variable([1.0])
