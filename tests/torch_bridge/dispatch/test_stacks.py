"""Fixes that meet on one op or one name, turned on and off in any order."""

import contextlib
import itertools
import pkgutil
import random

import pytest
import torch
import torch.nn.functional as F
import torch_xla

import torch_bridge
from fix_groups import torch_fixes
from torch_bridge import _switch
from torch_bridge._dispatch import fix as records
from torch_bridge._dispatch.rules import install
from torch_bridge._runtime.dispatcher import ops_with_kernel

aten = torch.ops.aten


@pytest.fixture
def new_fix(monkeypatch):
    torch_bridge.disable()
    _switch.all_fixes()
    monkeypatch.setattr(records, "FIXES", {})
    monkeypatch.setattr(records, "_COMPUTED", set())
    return lambda name: records.Fix(name, on_host=True, example=torch.clone)


def test_rules_and_hooks_keep_their_order_however_they_come_and_go(new_fix, device):
    computes, adds, doubles = map(new_fix, ["z", "a", "b"])
    computes.lower(aten.neg.default)(lambda self: self * 0 + 10)
    for target in aten.neg.default, "torch.nn.functional.softsign":
        adds.wrap(target)(lambda stock, self: stock(self) + 1)
        doubles.wrap(target)(lambda stock, self: stock(self) * 2)
    x, original = torch.tensor(3.0), F.softsign

    def check(on):
        starts = [10 if computes in on else -3, 0.75]
        expected = [(start + (adds in on)) * (1 + (doubles in on)) for start in starts]
        assert [(-x.to(device)).item(), F.softsign(x).item()] == expected

    for coming, going in itertools.product(
        itertools.permutations([computes, adds, doubles]), [1, -1]
    ):
        on = {fix: install(fix, strict=False) for fix in coming}
        for fix in (coming[1], *coming[::2][::going]):
            check(on)
            on.pop(fix).close()
        check(on)
        assert F.softsign is original


def test_a_wrapper_that_others_have_wrapped_or_imported(new_fix, monkeypatch):
    fix = new_fix("trial")
    fix.wrap("torch.nn.functional.softsign")(lambda stock, x: stock(x) + 1)
    monkeypatch.setattr(F, "softsign", F.softsign)
    x = torch.tensor(0.0)
    with install(fix, strict=False):
        imported = F.softsign
    assert imported(x) == 0
    with install(fix, strict=False):
        assert imported(x) == 1
        theirs = F.softsign = lambda x: imported(x) + 10
    assert F.softsign is theirs
    assert theirs(x) == 10
    with install(fix, strict=False):
        assert F.softsign(x) == 11


def snapshot():
    fixes = torch_fixes().values()
    keys = {binding.key for fix in fixes for binding in fix.bindings} | {"XLA"}
    ops = {op for key in keys for op in ops_with_kernel(key)}
    owners = {patch.target.rpartition(".")[0] for fix in fixes for patch in fix.patches} | {"torch"}
    return (
        {op: torch._C._dispatch_dump(op.name()) for op in ops},
        {
            (owner, name): value
            for owner in owners
            for name, value in vars(pkgutil.resolve_name(owner)).items()
            if callable(value)
        },
    )


def test_any_order_of_switches_leaves_torch_as_it_was(device):
    torch_bridge.disable()
    draw, names, before = random.Random(0), sorted(_switch.all_fixes()), snapshot()
    blocks = []
    for _ in range(25):
        choice = {
            draw.choice(["only", "skip"]): draw.sample(names, 30),
            "strict": draw.random() < 0.3,
        }
        if draw.random() < 0.4:
            torch_bridge.enable(**choice)
        elif blocks and draw.random() < 0.5:
            blocks.pop(draw.randrange(len(blocks))).close()
        else:
            blocks.append(contextlib.ExitStack())
            blocks[-1].enter_context(torch_bridge.enabled(**choice))
        with torch.inference_mode(), torch_xla.experimental.eager_mode_context(True):
            torch.ones(2, device=device).view(2, 1)
    for block in blocks:
        block.close()
    torch_bridge.disable()
    assert snapshot() == before


def test_a_fix_brings_those_that_it_needs(monkeypatch):
    fixes = _switch.all_fixes()
    assert {name for fix in fixes.values() for name in fix.needs} <= fixes.keys()
    monkeypatch.setattr(fixes["median"], "needs", ("sort",))
    monkeypatch.setattr(fixes["sort"], "needs", ("amax",))
    assert {"sort", "amax"} <= _switch.select_fixes("median", None)
    assert "sort" not in _switch.select_fixes("median", "sort")


def test_one_fix_alone_can_index_with_its_result(device):
    with torch_bridge.enabled(only="median"):
        x = torch.arange(6.0).view(2, 3).to(device)
        assert x.index_select(1, x.median(1).indices).tolist() == [[1, 1], [4, 4]]
