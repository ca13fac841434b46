import multiprocessing
import sys

import pytest

import torch_bridge
from torch_bridge import _switch
from torch_bridge.__main__ import main

ARGUMENTS = ["--", "--help", "a b"]
MODULE = """\
import sys, torch, torch_xla

def is_fixed(index):
    x = torch.tensor(float("inf"), dtype=torch.bfloat16).to(torch_xla.device())
    print(__name__, x.nan_to_num().isfinite().item())

if __name__ == "__main__":
    print(sys.argv[1:], flush=True)
    torch_xla.launch(is_fixed)
    is_fixed(0)
    x = torch.ones(3).to(torch_xla.device())
    for _ in range(2):
        torch.unique(x)
    sys.exit(3)
"""


def test_a_module_and_its_workers_get_the_fixes_and_report(run_python, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(MODULE)
    command = ["-m", "torch_bridge", "run", "--report", "-m", "project.train", *ARGUMENTS]
    done = run_python(command, status=3)
    assert done.stdout.splitlines() == [str(ARGUMENTS), "__mp_main__ True", "__main__ True"]
    worker, parent = (text.splitlines() for text in done.stderr.split("torch_bridge report")[1:])
    assert worker[2:4] == ["Ops that ran on the host: none", "Graphs compiled: 1"]
    assert "nan_to_num" in worker[1]
    assert "layer_norm" not in worker[1]
    assert parent[2:] == [
        "Ops that ran on the host:",
        f"  aten::_unique2, 2x, at {tmp_path / 'project/train.py'}:13",
        "Graphs compiled: 1",
    ]


def test_a_script_runs_as_under_python(monkeypatch, tmp_path):
    script = tmp_path / "a folder/train.py"
    script.parent.mkdir()
    script.write_text("import sys; sys.exit((__name__, sys.argv, sys.path[0]))")
    monkeypatch.setattr(sys, "argv", ["torch_bridge", "run", str(script), *ARGUMENTS])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(multiprocessing.current_process()._config, "torch_bridge", None)
    with torch_bridge.enabled(only=[]):
        with pytest.raises(SystemExit) as end:
            main()
        assert "nan_to_num" in _switch.active_fixes()
    assert end.value.code == ("__main__", [str(script), *ARGUMENTS], str(script.parent.resolve()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script at missing.py"),
        (["-m", "missing.train"], "there is no module named missing.train"),
        (["-m", "./train.py"], "there is no module named ./train.py"),
    ],
)
def test_a_missing_program(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr("sys.argv", ["torch_bridge", "run", *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err
