import multiprocessing
import operator

import pytest

import opweave as torch


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_writes_to_shared_memory(method):
    tensor = torch.ones(3)
    view = tensor[1:]
    assert not view.is_shared() and tensor.share_memory_() is tensor and view.is_shared()
    child = multiprocessing.get_context(method).Process(target=operator.imul, args=(view, 0))
    child.start()
    child.join()
    assert tensor.tolist() == [1, 0, 0]


def test_empty_tensors_can_be_shared():
    assert torch.empty(0).share_memory_().is_shared()
