from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import opweave as torch
from opweave.utils.data import default_collate, default_convert

Point = namedtuple("Point", "x y")


def test_a_batch_has_the_structure_of_a_sample():
    sample = OrderedDict(point=Point(np.ones(3, np.int16), 0.5), pair=(True, "name"))
    batch = default_collate([sample, sample])
    assert (type(batch), type(batch["point"]), type(batch["pair"])) == (OrderedDict, Point, list)
    assert (batch["point"].x.shape, batch["point"].x.dtype) == ((2, 3), torch.int16)
    assert (batch["point"].y.dtype, batch["pair"][0].dtype) == (torch.float64, torch.bool)
    assert batch["pair"][1] == ("name", "name")
    assert sample["point"].y == 0.5


@pytest.mark.parametrize(
    ("batch", "error"),
    [([None], TypeError), ([np.array(["a"])], TypeError), ([[1], [1, 2]], RuntimeError)],
)
def test_what_cannot_be_stacked_is_refused(batch, error):
    with pytest.raises(error):
        default_collate(batch)


def test_convert_touches_only_numeric_numpy_values():
    array, number, text = default_convert({"a": (np.ones(2), 1.0, np.str_("x"))})["a"]
    assert (type(array), type(number), type(text)) == (torch.Tensor, float, np.str_)
