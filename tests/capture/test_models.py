import json
from pathlib import Path

from tests.interpreters import environment, python


def test_transformers_models_are_one_graph_and_generate_takes_two():
    script = Path(__file__).with_name("transformers_graphs.py")
    process = python("-m", "opweave", "run", script, env=environment() | {"HF_HUB_OFFLINE": "1"})
    assert process.returncode == 0, process.stderr
    for name, seen in json.loads(process.stdout.splitlines()[-1]).items():
        assert seen == {"graphs": 2 if "tokens" in name else 1, "same": True}, name
