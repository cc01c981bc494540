"""Each entry of the operator table against ONNX Runtime, and against the page of coverage."""

import re
from pathlib import Path

import pytest

from tests.onnx.table_calls import REFUSALS, export_call, small_calls
from tests.operators.table import cases

PAGE = (Path(__file__).parents[2] / "docs" / "onnx-coverage.md").read_text()
HEADINGS = {
    name: section.partition("\n")[0]
    for section in PAGE.split("\n## ")[1:]
    for name in re.findall("`(.+?)`", section)
}
CASES = {name: entry for name, entry in cases().items() if small_calls(entry)}


@pytest.mark.parametrize("name", CASES)
def test_an_entry_exports_as_the_page_says(name):
    entry = CASES[name]
    call, heading = small_calls(entry)[0], HEADINGS.get(entry.name, "")
    opset = int(heading.split()[-1]) if heading.startswith("From opset") else 23
    try:
        program = export_call(entry, call, opset)
    except REFUSALS:
        assert not heading.startswith("From opset")
    else:
        assert program.verification and heading != "Not exported"
