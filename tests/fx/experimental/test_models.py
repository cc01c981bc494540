import json
from pathlib import Path

from tests.interpreters import environment, python


def test_models_traced_on_one_row_run_at_other_sizes():
    script = Path(__file__).with_name("transformers_traces.py")
    process = python("-m", "opweave", "run", script, env=environment() | {"HF_HUB_OFFLINE": "1"})
    assert process.returncode == 0, process.stderr
    for name, seen in json.loads(process.stdout.splitlines()[-1]).items():
        assert not seen["fixed"] and max(seen["errors"]) < 1e-5, (name, seen)
