"""The examples in the manual run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [
    "autograd",
    "compile",
    "compiler",
    "custom-operators",
    "dispatcher",
    "flags",
    "kernels",
    "onnx",
    "profiling",
    "quantization",
    "serving",
    "tracing",
    "vision",
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.M | re.S)
    assert blocks
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks))
    command = [sys.executable, "-m", "opweave", "run", str(script)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page", [*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []
