"""`enable`, `disable` and `enabled`."""

import math

import pytest
import torch

import torch_bridge


@pytest.fixture(autouse=True)
def _ends_disabled():
    yield
    torch_bridge.disable()


@pytest.fixture
def fixed(device):
    """The names, of two fixes, that are in effect, judged by their results."""

    def probe():
        x = torch.tensor([-math.inf, -math.inf], dtype=torch.bfloat16).to(device)
        right = {"nan_to_num": x.nan_to_num().isfinite().all(), "amax": x.float().amax(0).isinf()}
        return {name for name, is_right in right.items() if is_right.item()}

    return probe


def test_stock_is_back_after_disable(fixed):
    assert fixed() == set()
    torch_bridge.enable()
    torch_bridge.enable()
    assert fixed() == {"nan_to_num", "amax"}
    torch_bridge.disable()
    torch_bridge.disable()
    assert fixed() == set()


def test_only_and_skip(fixed):
    torch_bridge.enable(only="amax")
    assert fixed() == {"amax"}
    torch_bridge.enable(skip=iter(["amax"]))
    assert fixed() == {"nan_to_num"}


def test_blocks_nest_and_restore(fixed):
    torch_bridge.enable(only=["amax"])
    with torch_bridge.enabled():
        with pytest.raises(ZeroDivisionError), torch_bridge.enabled(only=[]):
            1 / len(fixed())
        assert fixed() == {"nan_to_num", "amax"}
    assert fixed() == {"amax"}


@pytest.mark.parametrize("option", ["only", "skip"])
def test_an_unknown_name_changes_nothing(option, fixed):
    torch_bridge.enable(only=["amax"])
    with pytest.raises(ValueError, match=r"no fix named 'nan2num'. Did you mean .*'nan_to_num'"):
        torch_bridge.enable(**{option: ["sort", "nan2num"]})
    assert fixed() == {"amax"}


def test_cpu_kernels_are_left_alone():
    def cpu_entries():
        table = torch._C._dispatch_dump_table("aten::nan_to_num").splitlines()
        return [line for line in table if line.startswith(("CPU", "AutogradCPU"))]

    before = cpu_entries()
    torch_bridge.enable()
    assert cpu_entries() == before != []
