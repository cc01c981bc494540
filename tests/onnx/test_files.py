"""A graph and its weights, as files that replace others."""

import itertools
import os
import shutil

import onnx
import onnxruntime
import pytest

import opweave as torch
from opweave import nn

X = torch.linspace(-1, 1, 64).view(1, 64)


def make(activation):
    return nn.Sequential(nn.Linear(64, 64), activation)


def computes(path, model):
    onnx.load(path)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})
    return torch.allclose(torch.from_numpy(result), model(X), atol=1e-5)


def modes(folder):
    return {each.name: each.stat().st_mode & 0o777 for each in folder.iterdir()}


@pytest.mark.parametrize("was_external", [True, False])
def test_the_pair_is_whole_after_every_step(tmp_path, monkeypatch, was_external):
    old, new, folder = make(nn.ReLU()), make(nn.Tanh()), tmp_path / "live"
    folder.mkdir()
    torch.onnx.export(old, X, folder / "m.onnx", external_data=was_external)
    replace, moments = os.replace, itertools.count()

    def replace_and_copy(*paths):
        replace(*paths)
        shutil.copytree(folder, tmp_path / f"moment{next(moments)}")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        torch.onnx.export(new, X, folder / "m.onnx")
    assert next(moments) >= 2 and set(modes(folder)) == {"m.onnx", "m.onnx.data"}
    assert computes(folder / "m.onnx", new)
    for each in tmp_path.glob("moment*"):
        assert computes(each / "m.onnx", old) or computes(each / "m.onnx", new)
        torch.onnx.export(old, X, each / "m.onnx")
        assert computes(each / "m.onnx", old) and not list(each.glob("m.*interim"))


@pytest.mark.parametrize(
    ("before", "external", "after"),
    [
        ({"m": 0o600}, True, {"m": 0o600, "m.data": 0o600}),
        ({"m": 0o644, "m.data": 0o640}, True, {"m": 0o644, "m.data": 0o640}),
        ({"m": 0o600, "m.data": 0o664}, True, {"m": 0o600, "m.data": 0o600}),
        ({"m": 0o644, "m.data": 0o640}, False, {"m": 0o640, "m.data": 0o640}),
    ],
)
def test_weights_stay_as_private_as_they_were(tmp_path, before, external, after):
    for name, mode in before.items():
        (tmp_path / name).write_text("old")
        (tmp_path / name).chmod(mode)
    torch.onnx.export(make(nn.ReLU()), X, tmp_path / "m", external_data=external)
    assert modes(tmp_path) == after
