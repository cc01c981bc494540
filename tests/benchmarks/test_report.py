import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import racing, report
from benchmarks.results import Results

MACHINE = {"processor": "Some <CPU>", "threads": 2, "target": "avx2", "peers": "torch 2.13"}


def entry(seconds, megabytes=100):
    costs = {"first_seconds": 1.0, "peak_bytes": megabytes * 10**6}
    return {"seconds": [seconds] * 3, "baseline": [0.1, 0.1, 0.9], **costs}


@pytest.fixture
def results(tmp_path):
    saved = Results(tmp_path / "results.json")
    first = {"torch": entry(0.1), "openvino": entry(0.025), "compiled": entry(0.05)}
    saved.add("models", MACHINE, {}, "a", first | {"eager": entry(0.125, 120)})
    second = {"torch": entry(0.1), "openvino": {"error": "wrong result"}, "eager": entry(0.02)}
    saved.add("models", MACHINE, {}, "b<", second | {"compiled": entry(0.0125)})
    return saved


def test_pages_show_losses_and_failures(results, tmp_path):
    shutil.copytree(racing.ROOT / "docs", tmp_path / "docs")
    (tmp_path / "README.md").write_text("Before\n<!-- bench: summary -->\nold\n<!-- end -->\nAfter")
    for _ in range(2):
        report.publish(tmp_path, Results(results.path), Results(None))
    page, readme = ((tmp_path / name).read_text() for name in ("docs/speed.md", "README.md"))
    assert page.count("| a | 100 ms | 4.00 | **0.80** | 2.00 | **0.50** |") == 1
    assert "| b< | 100 ms | wrong result | 5.00 | 8.00 | 8.00 |" in page
    assert "| geometric mean |  |  | 2.00 | 4.00 | 2.00 |" in page
    assert "| a | 100 MB | 100 MB | **120 MB** | 100 MB |" in page
    assert "| Inference | 2.00 | 4.00 |" in readme and "old" not in readme and "After" in readme
    assert "b<" in ElementTree.parse(tmp_path / "docs/speed.svg").getroot().itertext()


def test_a_refresh_keeps_only_what_this_machine_measured(results):
    results.add("models", MACHINE, {}, "a", {"compiled": entry(0.01)})
    row = Results(results.path).sections["models"]["rows"]["a"]
    assert (row["compiled"], row["openvino"]) == (entry(0.01), entry(0.025))
    results.add("models", MACHINE | {"threads": 4}, {}, "a", {"torch": entry(0.1)})
    assert results.sections["models"]["rows"] == {"a": {"torch": entry(0.1)}}


def test_the_check_refuses_wrong_values_shapes_and_tokens():
    values, tokens = np.linspace(-1, 1, 9), np.array([20000, 3])
    assert racing.agree([values + 1e-5, tokens], [values, tokens])
    for wrong in ([values + 0.01], [values * np.nan], [values[:1]], []):
        assert not racing.agree(wrong, [values])
    assert not racing.agree([tokens + 1], [tokens])
