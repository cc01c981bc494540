import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        (
            "operator_variants",
            "out: [3.0, 6.0]\nfunctionalized: 10.0\ngradient of the rate: -8.0\n",
        ),
        ("native_operators", "snake: 1.4134\nmoving average: [0.5, 0.75, 0.875]\n"),
    ],
)
def test_example(name, ending, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert capsys.readouterr().out.endswith(ending)
