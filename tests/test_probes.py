import pytest

import opweave as torch


def test_absent_hardware_reports_itself_absent():
    for module in (torch.cuda, torch.xpu, torch.mps, torch.accelerator):
        assert (module.is_available(), module.device_count()) == (False, 0)
    assert torch.cpu.is_available()


def test_script_leaves_python_as_it_is():
    for decorate in (torch.jit.script, torch.jit.ignore, torch.jit.ignore(drop=True)):
        assert decorate(abs) is abs


def test_unsupported_names_say_so_when_used():
    assert not isinstance(1, torch.cuda.Stream | None)
    with pytest.raises(NotImplementedError, match=r"torch\.cuda\.Stream"):
        torch.cuda.Stream()
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(abs, ())


def test_device_modules_by_name():
    assert (torch.get_device_module(), torch.get_device_module("cuda:0")) == (torch.cpu, torch.cuda)
    with pytest.raises(RuntimeError, match="meta"):
        torch.get_device_module("meta")


def test_older_autocast_probes():
    with torch.autocast("cpu", torch.float16):
        assert torch.is_autocast_cpu_enabled()
        assert torch.get_autocast_cpu_dtype() is torch.float16
