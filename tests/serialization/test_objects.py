"""Whole objects cross to and from PyTorch. `catalog.py` lists them, and says how to record them."""

import copy
import importlib
import io
import json
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import opweave as torch
from opweave import nn, optim
from opweave.nn.utils import prune

FILES = Path(__file__).parent / "files"
RECORDS = [FILES / "pytorch_objects.json.xz", FILES / "opweave_0.1_objects.json.xz"]
KINDS = list(json.loads(lzma.decompress(RECORDS[0].read_bytes())))
# A lazy property that PyTorch has computed by then.
CACHED = {"logits"}


@pytest.fixture(scope="module")
def report():
    code = "import catalog, sys; catalog.report(*sys.argv[1:])"
    command = [sys.executable, "-m", "opweave", "run", "-B", "-c", code, *RECORDS]
    done = subprocess.run(command, cwd=FILES.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("source", range(3), ids=["own", "pytorch", "release"])
def test_saved_objects_give_the_results_that_they_gave(report, source):
    records, results = (each[source] for each in report)
    assert len(records) > 200
    for name, entry in records.items():
        assert isinstance(results[name], list), f"{name}: {results[name]}"
        for found in results[name]:
            tolerance = 2e-2 if name == "Muon" else 1e-3  # It works in bfloat16.
            assert found == pytest.approx(entry["outcome"], rel=tolerance, abs=1e-4), name


def test_pickles_have_pytorchs_attributes(report):
    (own, pytorch, _), _ = report
    for name in set(KINDS) - {"LBFGS"}:  # PyTorch leaves out two that it needs.
        for kind, wanted in pytorch[name]["attributes"].items():
            assert set(own[name]["attributes"][kind]) - CACHED == set(wanted) - CACHED, (name, kind)


def test_pickles_have_pytorchs_names(report):
    (own, pytorch, _), _ = report
    known = {each for entry in pytorch.values() for each in entry["names"]}
    public = ("torch ", "torch.linalg ", "torch.nn.functional ")
    for name in KINDS:
        assert all(each in known or each.startswith(public) for each in own[name]["names"]), name


def test_every_name_in_released_files_is_still_there():
    for line in (FILES / "released_names.txt").read_text().splitlines():
        module, *names = line.split()
        for name in names:
            assert hasattr(importlib.import_module(module), name), (module, name)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    assert b"opweave" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


X, IDS = torch.arange(16.0).view(2, 2, 4).sin(), torch.tensor([[0, 1]])


@pytest.mark.parametrize(
    ("layer", "inputs", "newer"),
    [
        (nn.Upsample(scale_factor=1.6), [X], "recompute_scale_factor align_corners"),
        (nn.GELU(), [X], "approximate"),
        (nn.Hardswish(), [X], "inplace"),
        (nn.Conv1d(2, 1, 2), [X], "padding_mode"),
        (nn.AvgPool2d(2), [X], "divisor_override ceil_mode count_include_pad padding"),
        (nn.GRU(4, 2), [X], "proj_size _flat_weights_names"),
        (nn.MultiheadAttention(4, 2), [X] * 3, "batch_first _qkv_same_embed_dim"),
        (nn.TransformerEncoderLayer(4, 2, 4).eval(), [X], "norm_first activation"),
        (nn.EmbeddingBag(2, 2), [IDS], "include_last_offset padding_idx max_norm sparse"),
        (nn.CrossEntropyLoss(), [X, X.abs()], "label_smoothing ignore_index"),
        (nn.SmoothL1Loss(), [X, -X], "beta reduction"),
        (nn.KLDivLoss(reduction="sum"), [X, X.abs()], "log_target"),
        (nn.Linear(4, 2), [X], "_forward_hooks_with_kwargs _non_persistent_buffers_set"),
    ],
    ids=lambda each: type(each).__name__ if isinstance(each, nn.Module) else "",
)
def test_old_pickles_lack_newer_attributes(layer, inputs, newer):
    old = object.__new__(type(layer))
    old.__setstate__({k: v for k, v in layer.__getstate__().items() if k not in newer.split()})
    torch.testing.assert_close(old(*inputs), layer(*inputs))


def test_old_pickles_of_containers_and_optimizers():
    weights, named = nn.ParameterList([X.clone()]), nn.ParameterDict({"a": X})
    del weights._size, named._keys
    assert len(reloaded(weights)) == 1 and list(reloaded(named)) == ["a"]
    optimizer = optim.SGD([weight := nn.Parameter(torch.ones(1))], 0.5)
    for options in (optimizer.defaults, *optimizer.param_groups):
        del options["maximize"], options["nesterov"]
    optimizer, weight = reloaded((optimizer, weight))
    weight.grad = torch.ones(1)
    optimizer.step()
    assert weight.item() == 0.5


def test_a_new_hook_does_not_replace_one_from_another_process():
    layer = nn.Identity()
    later = layer.register_forward_hook(lambda *_: None).id + 1
    layer._forward_hooks[later] = lambda module, args, result: result + 1
    layer.register_forward_hook(lambda module, args, result: result * 2)
    assert layer(1) == 4


@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, prune.identity], ids=lambda f: f.__name__
)
@pytest.mark.parametrize("kind", [nn.Linear, nn.GRU])
def test_a_module_with_a_recomputed_weight_can_be_copied(wrap, kind):
    layer = wrap(kind(4, 2), "weight" if kind is nn.Linear else "weight_hh_l0").eval()
    wanted, twin = layer(X), copy.deepcopy(layer)
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    torch.testing.assert_close(twin(X), wanted)


def test_the_first_state_dicts_of_spectral_norm_load():
    layer, other = (nn.utils.spectral_norm(nn.Linear(4, 2)) for _ in range(2))
    wanted, state = layer(X), layer.state_dict()
    del state["weight_v"]
    other.load_state_dict(state | {"weight": layer.weight})
    torch.testing.assert_close(other.eval()(X), wanted)
    assert not nn.utils.remove_spectral_norm(other)._state_dict_hooks


def test_a_graph_is_not_traced_again():
    graph = torch.fx.Graph()
    noise = graph.call_function(torch.rand, (2,))
    graph.output(graph.call_method("add", (graph.placeholder("x"), noise), {"alpha": 2}))
    module = torch.fx.GraphModule(nn.Module(), graph)
    for twin in (reloaded(module), pickle.loads(pickle.dumps(module))):
        assert not twin(torch.ones(2)).equal(twin(torch.ones(2)))


def test_plain_pickles_of_functions_and_constants_name_only_torch():
    code = """import pickle, torch
values = torch.from_numpy, torch.einsum, torch.Tensor.add, torch.strided, torch.per_tensor_affine
assert pickle.loads(data := pickle.dumps(values)) == values and b"opweave" not in data, data"""
    assert subprocess.run([sys.executable, "-m", "opweave", "run", "-c", code]).returncode == 0


def test_a_scaler_keeps_its_scale():
    (scaler := torch.amp.GradScaler("cpu")).update(8.0)
    assert reloaded(scaler).state_dict() == scaler.state_dict()
