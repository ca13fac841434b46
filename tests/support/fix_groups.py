"""The fixes of torch itself, and those of other libraries, which only slow tests may import."""

import importlib

import pytest

from torch_bridge._switch import all_fixes


def torch_fixes():
    return {name: fix for name, fix in all_fixes().items() if not fix.library}


def library_fixes():
    """Those whose library is installed. This imports it, so that their ops are bound."""
    found = {n: fix for n, fix in all_fixes().items() if fix.library and fix.library.is_known()}
    for fix in found.values():
        importlib.import_module(fix.library.module)
        fix.bind_awaited()
    return found


def marks_of(fix):
    if not fix.library:
        return []
    reason = f"needs {fix.library.name}{fix.library.versions}"
    return [pytest.mark.slow, pytest.mark.skipif(not fix.library.is_known(), reason=reason)]


def each_fix(fixes):
    cases = [pytest.param(fix, id=fix.name, marks=marks_of(fix)) for fix in fixes]
    return pytest.mark.parametrize("fix", cases)


each_group = pytest.mark.parametrize(
    "group", [torch_fixes, pytest.param(library_fixes, marks=pytest.mark.slow)]
)
