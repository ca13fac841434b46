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
READ_BACK_ONCE = [
    "Read-backs: 1",
    "  1x at project/train.py:5; 1 ran a graph",
    "Graphs compiled: 1",
    "Recompiles: none",
]


def test_a_module_and_its_workers_get_the_fixes_and_report(run_python, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(MODULE)
    command = ["-m", "torch_bridge", "run", "--report", "-m", "project.train", *ARGUMENTS]
    done = run_python(command, status=3)
    assert done.stdout.splitlines() == [str(ARGUMENTS), "__mp_main__ True", "__main__ True"]
    worker, parent = (text.splitlines() for text in done.stderr.split("torch_bridge report")[1:])
    assert worker[2:7] == ["Ops that ran on the host: none", *READ_BACK_ONCE]
    assert "nan_to_num" in worker[1]
    assert "layer_norm" not in worker[1]
    assert parent[2:] == [
        "Ops that ran on the host:",
        "  aten::_unique2, 2x, at project/train.py:13",
        *READ_BACK_ONCE,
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


EVERY_MODE = """\
import threading, torch, torch_xla
from torch_xla.debug import metrics
from torch_xla.experimental.scan import scan

def train(device, results):
    weight = torch.linspace(0, 1, 12).view(3, 4).to(device).requires_grad_()
    for size in (2, 2, 3):
        rows = torch.arange(size).to(device)
        loss = torch.dropout(weight[rows].sin(), 0.5, True).sum()
        loss.backward()
        torch_xla.sync()
    results[device.index] = weight.grad.tolist()

def on_device(index, results):
    torch_xla._XLAC._xla_set_default_device(f"xla:{index}")
    train(torch_xla.device(), results)

results = {}
on_device(0, results)
device = torch_xla.device()
steps = torch.ones(4, 3).to(device).requires_grad_()
for _ in range(4):
    steps.grad = None
    carry, _ = scan(lambda c, x: ((c + x * c).sin(), x + c), steps[0], steps)
    carry.sum().backward()
    torch_xla.sync()
compiled = torch.compile(lambda x: x.sin() * 2, backend="openxla", dynamic=False)
print(steps.grad.tolist(), [compiled(torch.ones(n).to(device)).tolist() for n in (2, 2, 3)])
state = torch.ones(5).to(device)
for _ in range(8):
    state = state.cos()
    state.sum().item()
print(metrics.counter_value("UncachedCompile"), metrics.counter_value("CachedCompile"))
threads = [threading.Thread(target=on_device, args=(index, results)) for index in (1, 2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(sorted(results.items()))
"""


def test_reporting_changes_no_result_and_no_compile(run_python, tmp_path):
    (tmp_path / "train.py").write_text(EVERY_MODE)
    plain, reported = (
        run_python(["-m", "torch_bridge", "run", *option, "train.py"], CPU_NUM_DEVICES="3")
        for option in ([], ["--report"])
    )
    assert "(2, [[" in plain.stdout
    assert reported.stdout == plain.stdout
    assert "a shape changed at train.py:8" in reported.stderr
    assert "a shape changed at train.py:27" in reported.stderr
