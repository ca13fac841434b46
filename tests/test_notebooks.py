from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# What each notebook's text tells the reader, checked in its kernel after its last cell.
CLAIMS = {
    "1_before_and_after": """
for program in (replace_nan, row_maxima):
    results = three_ways(program)
    assert verdict(results["fixed"], results["CPU"]) == "matches the CPU", results
    assert verdict(results["stock"], results["CPU"]) != "matches the CPU", results
assert three_ways(jagged_maxima)["fixed"].tolist() == [len(row) - 1 for row in rows]
assert not any(three_ways(equals_itself).values())
assert "aten::equal" in ops_run_on_host(equals_itself)
with torch_bridge.enabled():
    assert not ops_run_on_host(equals_itself)
cells = [cell for row in verdicts for cell in row]
assert {cell["fixed"] for cell in cells} == {"matches the CPU", "not defined on the CPU"}
assert any(cell["stock"] == "differs" for cell in cells)
""",
    "2_from_jax": """
for title, (theirs, ours) in pairs.items():
    assert not jnp.array_equal(theirs, ours, equal_nan=True), title
on_cpu = scores.detach().cpu().requires_grad_()
expected = 20 * torch.tanh(on_cpu.nan_to_num() / 20)
expected.sum().backward()
torch.testing.assert_close((capped.cpu(), scores.grad.cpu()), (expected, on_cpu.grad))
""",
    "3_debugging_float16": """
first_overflow = next(block for block, peak in enumerate(peaks) if peak > overflow)
assert report.first.module == f"transformer.h.{first_overflow}.ln_1"
assert stock_logits.isfinite().all()
assert not torch.allclose(stock_logits, on_cpu.logits, rtol=0.02)
assert torch.allclose(fixed_logits, on_cpu.logits, rtol=0.02)
assert faulty.op == "aten.mul.Tensor"
assert repaired is None
""",
}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def set_up_cell(path):
    return code_cells(nbformat.read(path, as_version=4))[0].source


@pytest.fixture(autouse=True)
def outside_colab(monkeypatch):
    monkeypatch.delenv("COLAB_RELEASE_TAG", raising=False)


@pytest.mark.slow
@each_notebook
def test_runs_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("XLA_FLAGS")  # a reader has none
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert "device: CPU" in "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


def test_set_up_cells_differ_only_in_their_last_line():
    shared, calls = zip(*(set_up_cell(path).rsplit("\n", 1) for path in NOTEBOOKS), strict=True)
    assert len(set(shared)) == 1
    for_torch, for_jax = "set_up(with_torch=True, torch_on_tpu=True)", "set_up(with_torch=False)"
    assert calls == (for_torch, for_jax, for_torch)


def test_set_up_installs_nothing_where_the_package_imports(run_python):
    printed = run_python(set_up_cell(NOTEBOOKS[0]), PIP_NO_INDEX="1").stdout
    assert printed.startswith("Ready, no restart needed")


def test_set_up_on_colab_asks_for_a_source(run_python):
    cell = set_up_cell(NOTEBOOKS[0])
    done = run_python(cell, status=1, COLAB_RELEASE_TAG="any", PIP_NO_INDEX="1")
    assert "Set it to an xla-ops folder, an uploaded wheel or a git URL" in done.stderr
    assert done.stdout == ""


@each_notebook
def test_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))
