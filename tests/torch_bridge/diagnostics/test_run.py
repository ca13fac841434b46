import pytest

from torch_bridge.__main__ import main

RUN = ["-m", "torch_bridge", "run"]
SCRIPT = """
import sys, torch, torch_xla, neighbour

def is_fixed(index):
    x = torch.tensor(float("inf"), dtype=torch.bfloat16).to(torch_xla.device())
    print(__name__, x.nan_to_num().isfinite().item())

if __name__ == "__main__":
    print(sys.argv, flush=True)
    torch_xla.launch(is_fixed)
    is_fixed(0)
    sys.exit(neighbour.STATUS)
"""


def test_a_script_and_its_workers_get_the_fixes_and_its_status_passes(run_python, tmp_path):
    (tmp_path / "a folder").mkdir()
    (tmp_path / "a folder/neighbour.py").write_text("STATUS = 3")
    (tmp_path / "a folder/train.py").write_text(SCRIPT)
    arguments = ["./a folder/train.py", "--", "--help", "a b"]
    done = run_python([*RUN, *arguments], status=3)
    assert done.stdout.splitlines() == [str(arguments), "__mp_main__ True", "__main__ True"]


def test_a_missing_script(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["torch_bridge", "run", "missing.py"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "there is no script at missing.py" in capsys.readouterr().err
