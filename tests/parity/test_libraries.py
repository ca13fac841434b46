"""The programs on other libraries, in a process of their own, since these keep global state."""

import importlib.metadata

import pytest

from .report import libraries_page
from .results import Result, Verdict, read_results

LANGUAGE = "accelerate peft safetensors sentence-transformers transformers trl"
OTHERS = "diffusers lightning timm torch_geometric torchaudio torchmetrics torchvision"


@pytest.mark.slow
def test_every_program_matches_the_cpu(run_python, tmp_path):
    command = "-m tests.parity libraries --only ours --fast-compile --out run.jsonl"
    run_python(command.split())
    results = read_results([tmp_path / "run.jsonl"])
    assert [result for result in results if not result.verdict.matches] == []
    assert {result.column for result in results} == {*LANGUAGE.split(), *OTHERS.split()}


def test_the_page_has_each_library_with_its_version_and_programs():
    raises = Verdict("raises", {"results": "raises: no such device"}, [])
    cells = [
        ("save", "numpy", "stock", raises),
        ("save", "numpy", "ours", Verdict("match", {}, ["aten::nonzero"])),
        ("fit", "jax", "ours", Verdict("match", {}, [])),
    ]
    page = libraries_page([Result("libraries", *cell[:3], 0, cell[3]) for cell in cells])
    rows = page.splitlines()
    assert f"| [numpy](#numpy) | {importlib.metadata.version('numpy')} | 0 of 1 | 1 of 1 |" in rows
    assert "| All that match |  | 0 of 1 | 2 of 2 |" in rows
    assert (
        rows.index("## jax") < rows.index("| `fit` | not run | matches |") < rows.index("## numpy")
    )
    assert rows[-1] == "| `save` | raises: no such device | matches; on the host: `nonzero` |"
