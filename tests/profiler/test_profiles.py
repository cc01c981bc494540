import gzip
import json
import threading

import pytest

import opweave as torch
from opweave.profiler import profile, record_function, schedule, tensorboard_trace_handler


def counts(found):
    return {row.key: row.count for row in found.key_averages()}


def test_each_call_is_one_event_inside_its_caller():
    x = torch.ones(2, 4, requires_grad=True)
    with profile(record_shapes=True) as found, record_function("step"):
        (x * x * x).sum().backward()
    step, product = found.events()[:2]
    assert [each.name for each in step.cpu_children[:3]] == ["aten::mul", "aten::mul", "aten::sum"]
    assert (product.input_shapes, product.input_dtypes) == ([[2, 4]] * 2, ["float32"] * 2)
    assert counts(found)["autograd::engine::evaluate_function: MulBackward0"] == 2
    assert found.events().self_cpu_time_total == pytest.approx(step.cpu_time_total)
    assert x.grad.tolist() == [[3] * 4] * 2


def test_routes_are_bare_again_afterwards_even_after_an_error():
    x, routes = torch.ones(2), torch.ops.aten.mm.default.routes
    with pytest.raises(RuntimeError), profile() as found:
        x.mm(x)
    x[None].mm(x[:, None])
    assert counts(found) == {"aten::mm": 1}
    assert not any(each.__module__.endswith("timing") for each in routes.values())


def test_compiled_kernels_appear_and_labels_neither_break_nor_recompile():
    def function(x, w):
        with record_function("inside"):
            return (x @ w).relu()

    x, w = torch.randn(8, 16), torch.randn(16, 16)
    compiled = torch.compile(record_function("around")(function), fullgraph=True)
    expected = compiled(x, w)
    with profile(record_shapes=True) as found:
        result = compiled(x, w)
    assert torch.equal(result, expected)
    (kernel,) = found.events()
    assert (kernel.name, kernel.activity_type) == ("matmul + relu", "kernel")
    assert any(shape[-2:] == [8, 16] for shape in kernel.input_shapes)


def test_flops_and_memory_are_counted_once():
    layer, x = torch.nn.Linear(4, 3), torch.ones(5, 2, 4)
    image, weight = torch.ones(1, 2, 5, 5), torch.ones(3, 2, 3, 3)
    with profile(with_flops=True, profile_memory=True) as found:
        layer(x).view(-1).relu_()
        torch.conv2d(image, weight)
    total = found.events().total_average()
    assert total.flops == 2 * 10 * 4 * 3 + 2 * 27 * 18
    assert total.self_cpu_memory_usage == 4 * (30 + 27)
    assert "Self CPU Mem" in found.key_averages().table()


def test_the_table_sorts_limits_and_groups():
    with profile(record_shapes=True) as found:
        for size in (1, 2, 2):
            torch.empty(size).neg()
    rows = found.key_averages(group_by_input_shape=True)
    assert [(r.input_shapes, r.count) for r in rows if "neg" in r.key] == [([[1]], 1), ([[2]], 2)]
    lines = rows.table(sort_by="count", row_limit=2).splitlines()
    assert [line.split()[0] for line in lines[3:-2]] == ["aten::empty", "aten::neg"]
    with pytest.raises(ValueError, match="sort by 'speed'"):
        rows.table(sort_by="speed")


def test_a_schedule_saves_a_trace_for_each_cycle(tmp_path):
    steps = schedule(wait=1, warmup=1, active=2, repeat=2, skip_first=1, skip_first_wait=1)
    handler = tensorboard_trace_handler(tmp_path / "new", use_gzip=True)
    with profile(schedule=steps, on_trace_ready=handler) as found:
        for _ in range(12):
            found.step()
    files = sorted((tmp_path / "new").iterdir())
    traces = [json.loads(gzip.decompress(each.read_bytes()))["traceEvents"] for each in files]
    assert [[event["name"][-2:] for event in each] for each in traces] == [
        ["#2", "#3"],
        ["#6", "#7"],
    ]


def test_threads_have_their_own_nesting_and_labels_stay_text(tmp_path):
    name = 'a "label"\n\\'
    with profile() as found, record_function(name):
        thread = threading.Thread(target=torch.empty, args=(2,))
        thread.start()
        thread.join()
    assert [each.cpu_parent for each in found.events()] == [None, None]
    found.export_chrome_trace(tmp_path / "trace.json")
    label, inner = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert label["name"] == name and label["tid"] != inner["tid"]
    assert label["ts"] < inner["ts"] < inner["ts"] + inner["dur"] < label["ts"] + label["dur"]


def test_stacks_name_the_caller(tmp_path):
    with torch.autograd.profiler.profile(with_stack=True) as found:
        torch.ones(2)
    assert (
        found.key_averages(group_by_stack_n=1)[0].stack[0].endswith("test_stacks_name_the_caller")
    )
    found.export_stacks(tmp_path / "stacks")
    assert "test_stacks_name_the_caller;aten::ones " in (tmp_path / "stacks").read_text()


def test_one_profile_at_a_time():
    with profile() as outer:
        with pytest.raises(RuntimeError, match="another profile"):
            profile().start()
        torch.empty(1)
    assert counts(outer) == {"aten::empty": 1}


@pytest.mark.parametrize("enter", ["_record_function_enter", "_record_function_enter_new"])
def test_operators_mark_a_range(enter):
    x, marks = torch.ones(2), torch.ops.profiler
    with torch.profiler.profile() as taken:
        handle = getattr(marks, enter)("mine")
        x.sin()
        marks._record_function_exit(handle)
        x.cos()
    parents = {each.name: each.cpu_parent and each.cpu_parent.name for each in taken.events()}
    assert parents == {"mine": None, "aten::sin": "mine", "aten::cos": None}
    assert all(each.thread < 2**32 for each in taken.events())
