import json
from pathlib import Path

import numpy as np
import pytest

import opweave
from tests.interpreters import environment, python


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    script, folder = (
        Path(__file__).with_name("transformers_checks.py"),
        tmp_path_factory.mktemp("m"),
    )
    offline = environment() | {"HF_HUB_OFFLINE": "1"}
    process = python("-m", "opweave", "run", script, folder, env=offline)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout.splitlines()[-1])
    assert found.pop("version") == opweave.__opweave__
    assert len(list(folder.glob("*/model.safetensors"))) == 4
    return found


def test_saved_models_load_unchanged(seen):
    for name, model in seen.items():
        assert np.std(model["built"]) > 0, name
        np.testing.assert_allclose(model["reloaded"], model["built"], 1e-6, 1e-6, err_msg=name)


def test_fused_attention_equals_eager_attention(seen):
    for name, model in seen.items():
        assert model["attention"] == "sdpa", name
        tolerance = 1e-3 * np.std(model["built"])
        np.testing.assert_allclose(model["eager"], model["built"], atol=tolerance, err_msg=name)


def test_cached_generation_equals_uncached(seen):
    for name in ("gpt2", "llama", "t5"):
        assert seen[name]["cached"] == seen[name]["uncached"], name
        assert len(np.unique(np.array(seen[name]["cached"])[:, -6:])) > 1, name


def test_a_pipeline_answers_each_item_however_it_is_given():
    script = Path(__file__).with_name("pipeline_checks.py")
    offline = environment(script.parents[1]) | {"HF_HUB_OFFLINE": "1"}
    process = python("-m", "opweave", "run", script, env=offline)
    assert process.returncode == 0, process.stderr
    assert "token-classification in chunks" in process.stdout
