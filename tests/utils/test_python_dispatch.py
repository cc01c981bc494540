import copy
import pickle

import opweave as torch
from opweave.utils._python_dispatch import return_and_correct_aliasing
from opweave.utils._pytree import tree_map_only


class Wrapped(torch.Tensor):
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        plain, options = tree_map_only(cls, lambda x: x.inner, (args, kwargs))
        result = tree_map_only(torch.Tensor, cls, func(*plain, **options))
        return return_and_correct_aliasing(func, args, kwargs, result)


def test_aliasing_is_corrected_for_views_writes_and_changes_of_shape():
    x = Wrapped(torch.ones(2, 3))
    assert x[0].untyped_storage() is x.untyped_storage()
    assert torch.add(x, x, out=x) is x and x.inner.sum().item() == 12
    assert x.unsqueeze_(0) is x and x.shape == x.inner.shape == (1, 2, 3)


def test_a_wrapper_is_pickled_and_copied_by_its_attributes():
    x = Wrapped(torch.arange(2.0))
    for twin in (pickle.loads(pickle.dumps(x)), copy.copy(x)):
        assert type(twin) is Wrapped and (twin + 1).inner.tolist() == [1, 2]


def test_converting_a_module_converts_the_insides_of_wrapper_parameters():
    layer = torch.nn.Linear(2, 2)
    layer.weight = torch.nn.Parameter(Wrapped(torch.ones(2, 2)))
    assert layer.double().weight.dtype is layer.weight.inner.dtype is torch.float64
