import base64
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
HOSTED = ["COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"]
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
    "4_fine_tuning": """
assert model.device == on_device.device == device
assert {weight.dtype for weight in model.parameters()} == {torch.float32}
before, loaded_on_device, loaded_on_cpu = losses.values()
assert loaded_on_cpu < before / 10
torch.testing.assert_close(loaded_on_device, loaded_on_cpu, rtol=1e-3, atol=0)
assert completed == complete(on_cpu) == [start + end for start, end in FACTS.items()]
assert all(result.startswith("raises") for result in on_stock.values()), on_stock
""",
}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def set_up_cell(path):
    return code_cells(nbformat.read(path, as_version=4))[0].source


@pytest.fixture(autouse=True)
def on_a_machine_of_ones_own(monkeypatch):
    for name in HOSTED:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.slow
@each_notebook
def test_runs_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("XLA_FLAGS")  # a reader has none
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    assert_shows_a_run_on_the_cpu(notebook)


def assert_shows_a_run_on_the_cpu(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert "device: CPU" in "".join(output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_set_up_cells_differ_only_in_their_last_line():
    shared, calls = zip(*(set_up_cell(path).rsplit("\n", 1) for path in NOTEBOOKS), strict=True)
    assert len(set(shared)) == 1
    for_torch, for_jax = "set_up(with_torch=True, torch_on_tpu=True)", "set_up(with_torch=False)"
    assert calls == (for_torch, for_jax, for_torch, f'{for_torch[:-1]}, needs=["peft"])')


def test_set_up_installs_nothing_where_the_package_imports(run_python):
    printed = run_python(set_up_cell(NOTEBOOKS[0]), PIP_NO_INDEX="1").stdout
    assert printed.startswith("Ready, no restart needed")


@pytest.mark.parametrize("variable", HOSTED)
def test_set_up_on_a_hosted_runtime_replaces_what_suits_another_torch(variable, run_python):
    definitions, call = set_up_cell(NOTEBOOKS[0]).rsplit("\n", 1)
    runtime = {"torch": "2.8.0", "torchvision": "0.23.0", "jax": "0.7.2", "libtpu": "0.0.17"}
    pretence = f"SOURCE, pip, installed_versions = '.', print, lambda: {runtime}"
    printed = run_python("\n".join([definitions, pretence, call]), **{variable: "any"}).stdout
    install, uninstall, _ = printed.splitlines()
    assert re.fullmatch(r"install xla-ops\[torch] @ \S+ jax==0.7.2 libtpu==0.0.21.\*", install)
    assert uninstall == "uninstall --yes torchvision"


def test_set_up_on_colabs_pinned_runtime_keeps_its_torch_and_adds_peft(run_python):
    definitions, call = set_up_cell(NOTEBOOKS[3]).rsplit("\n", 1)
    runtime = {"torch": "2.9.0+cpu", "torchvision": "0.24.0+cpu", "torchcodec": "0.8.0"}
    pretence = f"SOURCE, pip, installed_versions = '.', print, lambda: {runtime}"
    printed = run_python("\n".join([definitions, pretence, call]), COLAB_RELEASE_TAG="any").stdout
    assert printed.splitlines()[1:] == ["install peft", "Ready, no restart needed: torch 2.9.0+cpu"]


def test_set_up_on_colab_asks_for_a_source(run_python):
    cell = set_up_cell(NOTEBOOKS[0])
    done = run_python(cell, status=1, COLAB_RELEASE_TAG="any", PIP_NO_INDEX="1")
    assert "Set it to an xla-ops folder, an uploaded wheel or a git URL" in done.stderr
    assert done.stdout == ""


def test_the_readmes_picture_is_that_of_the_fine_tuning_notebook():
    picture = base64.b64encode((ROOT / "docs/fine-tuning.png").read_bytes()).decode()
    assert picture in NOTEBOOKS[3].read_text()


@each_notebook
def test_is_stored_with_outputs_and_no_local_path(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert_shows_a_run_on_the_cpu(notebook)
    assert "not on a TPU" in notebook.cells[0].source
    assert code_cells(notebook)[0].metadata.jupyter.source_hidden
    assert not re.search(r"site-packages|[ >\"]/(home|root|tmp|work)/", path.read_text())
