"""A fix of a library waits for its import, and steps aside on a version that it does not know."""

import importlib
import itertools
import sys

import pytest
import torch

import torch_bridge
from torch_bridge._dispatch import fix as records
from torch_bridge._dispatch.libraries import Library
from torch_bridge._dispatch.rules import install

SOURCE = """
import torch
ops = torch.library.Library(__name__, "DEF")
ops.define("twice(Tensor x) -> Tensor")
ops.impl("twice", lambda x: x * 2, "CPU")
def answer(): return 1
"""
numbers = itertools.count()


@pytest.fixture
def name(tmp_path, monkeypatch):
    """Of a library at version 1.2.dev0, which is installed and not yet imported."""
    name = f"trial_library_{next(numbers)}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    (tmp_path / f"{name}-1.2.dev0.dist-info").mkdir()
    (tmp_path / f"{name}-1.2.dev0.dist-info/METADATA").write_text("Version: 1.2.dev0\n")
    monkeypatch.syspath_prepend(tmp_path)
    torch_bridge.disable()
    monkeypatch.setattr(records, "FIXES", {})
    return name


def fix_of(name, versions=">=1,<2"):
    fix = records.Fix("trial", on_host=True, example=torch.clone, library=Library(name, versions))
    fix.wrap(f"{name}.answer")(lambda stock: stock() + 1)
    fix.lower(f"{name}::twice")(lambda x: x * 3)
    return fix


def answers(name, device):
    library = importlib.import_module(name)
    return library.answer(), getattr(torch.ops, name).twice(torch.ones(1).to(device)).item()


def test_it_comes_on_with_the_import_and_again_after_it(name, device):
    fix = fix_of(name)
    with install(fix, strict=False):
        assert name not in sys.modules
        assert answers(name, device) == (2, 3)
    assert answers(name, device) == (1, 2)
    with install(fix, strict=False):
        assert answers(name, device) == (2, 3)


def test_one_that_was_turned_off_waits_no_longer(name, device):
    install(fix_of(name), strict=False).close()
    assert answers(name, device) == (1, 2)


def test_it_steps_aside_on_another_version(name, device):
    with install(fix_of(name, ">=2"), strict=False):
        assert answers(name, device) == (1, 2)


def test_it_steps_aside_if_what_it_hooks_has_moved(name, device):
    fix = fix_of(name)
    fix.wrap(f"{name}.moved")(lambda stock: stock())
    with install(fix, strict=False), pytest.warns(UserWarning, match=f"a fix of {name}.*moved"):
        assert answers(name, device) == (1, 2)


def test_a_library_that_is_absent_is_not_known():
    assert not Library("no_such_library.module", ">=0").is_known()
