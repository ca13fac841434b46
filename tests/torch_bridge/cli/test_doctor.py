"""`python -m torch_bridge doctor`, with fixes that are broken on purpose."""

import json

import pytest

PROGRAM = """
    import os, sys, torch
    from torch_bridge._cli.main import main
    from torch_bridge._dispatch.fix import Fix

    neg = Fix("neg", "is wrong here", dtypes=(torch.float32,), example=torch.neg)
    neg.lower(torch.ops.aten.neg.default)(lambda self: self)
    sign = Fix("sign", "aborts here", dtypes=(torch.float32,), example=torch.sign)
    sign.compose(torch.ops.aten.sign.default)(lambda self: os._exit(1))
    Fix("unique", on_host=True, dtypes=(torch.int64,), example=torch.unique)
    if __name__ == "__main__":
        sys.argv[1:] = ["doctor", "neg", "sign", "unique", "nan_to_num", "--report", "out.json"]
        sys.exit(main())
"""


@pytest.mark.slow
def test_reports_wrong_results_aborts_and_trips_to_the_host(run_python, tmp_path):
    printed = run_python(PROGRAM, status=1).stdout
    rows = [line.split() for line in printed.splitlines()]
    verdicts = [(row[0], row[2]) for row in rows if row[1:2] in (["float32"], ["int64"])]
    assert verdicts == [
        ("neg", "DIFFERS"),
        ("sign", "DIFFERS"),
        ("unique", "ON"),
        ("nan_to_num", "fixed"),
    ]
    assert "Of 6 checks, stock passes 2 and fixed passes 3." in printed

    report = json.loads((tmp_path / "out.json").read_text())
    assert report["versions"]["torch_xla"].startswith("2.9")
    assert report["device"] == {"kind": "CPU", "count": 1}
    assert report["checks"][1]["fixed"] == {"status": "differs", "fault": "aborts the process"}
