"""The lists in the docs are those of the code."""

import re
from pathlib import Path

import xla_ops
from torch_bridge._cli.op_table import op_table

ROOT = Path(__file__).parents[1]


def test_the_op_table_is_current():
    assert (ROOT / "docs/op-table.md").read_text() == op_table() + "\n"


def test_the_jax_page_names_every_function():
    rows = [line for line in (ROOT / "docs/jax.md").read_text().splitlines() if line[:1] == "|"]
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(xla_ops.__all__)


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()
