import copy

import pytest

import opweave as torch
from opweave import nn


def model():
    return nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))


def test_loading_copies_and_assigning_shares():
    saved, copied, assigned = model().state_dict(), model(), model().to("meta")
    assert repr(copied.load_state_dict(saved)) == "<All keys matched successfully>"
    assigned.load_state_dict(saved, assign=True)
    assert copied[0].weight.tolist() == saved["0.weight"].tolist()
    assert copied[0].weight.data_ptr() != saved["0.weight"].data_ptr()
    assert assigned[0].weight.data_ptr() == saved["0.weight"].data_ptr()
    assert assigned[0].weight.requires_grad


def test_mismatches_are_reported():
    saved = model().state_dict()
    saved["0.other"], saved["2.bias"] = saved.pop("1.bias"), torch.ones(1)
    assert model().load_state_dict(saved, strict=False) == (["1.bias"], ["2.bias", "0.other"])
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "1.bias"'):
        model().load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.bias"):
        model().load_state_dict({"0.bias": torch.ones(1)}, strict=False)


def test_extra_state_travels():
    class Counter(nn.Module):
        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    counter = Counter()
    counter.load_state_dict({"_extra_state": 7})
    assert counter.state_dict() == {"_extra_state": 7}


def test_hooks_rename_keys_and_follow_copies():
    layer, loaded = nn.Linear(1, 1), []

    def on_load(module, state, *rest):
        loaded.append(module)
        state["weight"] = state.pop("w")

    layer.register_state_dict_post_hook(lambda _, state, *rest: state.update(w=state.pop("weight")))
    layer.register_load_state_dict_pre_hook(on_load)
    layer.register_load_state_dict_post_hook(lambda _, keys: keys.unexpected_keys.clear())
    twin = copy.deepcopy(layer)
    twin.load_state_dict(layer.state_dict() | {"w": torch.full((1, 1), 5.0), "junk": 1})
    assert (loaded, twin.weight.item()) == ([twin], 5)
