"""Sharding, `torch_xla.launch` and the compile cache, on several devices of the CPU plugin."""

import json
import textwrap

import pytest

pytestmark = pytest.mark.slow


def test_spmd_gives_the_cpus_results_and_adds_no_gather(run_python, tmp_path):
    done = run_python(
        """
        import pathlib, re
        import torch, torch.nn.functional as F, torch_bridge, torch_xla
        import torch_xla.distributed.spmd as spmd
        from torch_bridge._dispatch.examples import edge_values, with_gradient

        torch_bridge.enable()
        torch_xla.runtime.use_spmd()
        mesh = spmd.get_1d_mesh("rows")
        assert mesh.size() == 4

        def along_rows(x):
            return (
                x.nan_to_num(nan=-torch.inf), x.logaddexp(x * 2), x // 3, x.max(1), x.nansum(1),
                x.logsumexp(1), x.cummax(1), x.sort(stable=True), x.nanmedian(1).values,
                with_gradient(lambda x: F.elu(F.layer_norm(x.nan_to_num(0, 0, 0), [6])))(x),
                torch_bridge.ops.amin(x, 1) if x.is_xla else x.amin(1),
            )

        def across_rows(x):
            return x.amax(0), x.argmin(0), x.cummin(0), x.sort(dim=0, stable=True)

        x, seen = edge_values(torch.float32).repeat(2, 1), set()
        for program in along_rows, across_rows:
            sharded = x.to(torch_xla.device())
            spmd.mark_sharding(sharded, mesh, ("rows", None))
            results = torch.utils._pytree.tree_leaves(program(sharded))
            torch_xla.sync(wait=True)
            dumps = set(pathlib.Path("dump").glob("*SyncTensors*after_optimizations.txt")) - seen
            text = "".join(dump.read_text() for dump in dumps)
            print(bool(text), bool(re.search("all-gather|all-reduce|all-to-all", text)))
            got, want = [r.cpu() for r in results], torch.utils._pytree.tree_leaves(program(x))
            torch.testing.assert_close(got, want, equal_nan=True)
            seen = set(pathlib.Path("dump").iterdir())
        """,
        CPU_NUM_DEVICES="4",
        XLA_FLAGS=f"--xla_dump_to={tmp_path / 'dump'}",
    )
    assert done.stdout.splitlines() == ["True False", "True True"]


@pytest.mark.parametrize(
    ("launcher", "devices", "processes"),
    [
        # On the CPU plugin `launch` starts one process, with a thread for each device.
        ("", "2", 1),
        ("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2", "1", 2),
    ],
)
def test_launch_runs_the_fixes_in_each_worker(launcher, devices, processes, run_python, tmp_path):
    program = """
        import json, os, pathlib
        import torch, torch_bridge, torch_xla

        torch_bridge.enable()

        def work(index):
            x = torch.full((2,), -torch.inf).to(torch_xla.device())
            report = [os.getpid(), x.amax(0).item() == -torch.inf]
            pathlib.Path(f"{index}.json").write_text(json.dumps(report))

        if __name__ == "__main__":
            torch_xla.launch(work)
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    run_python([*launcher.split(), "program.py"], CPU_NUM_DEVICES=devices)
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert [is_fixed for _, is_fixed in reports] == [True, True]
    assert len({pid for pid, _ in reports}) == processes


def test_another_process_in_another_folder_finds_the_cached_graph(run_python, tmp_path):
    """The CPU plugin stores an executable but cannot load it, so finding it is all there is."""
    program = f"""
        import torch, torch.nn.functional as F, torch_bridge, torch_xla
        from torch_xla.debug import metrics

        torch_bridge.enable()
        torch_xla.runtime.initialize_cache({str(tmp_path / "cache")!r})
        x = torch.ones(4, 6).to(torch_xla.device())
        y = F.layer_norm(x.nan_to_num(2.0), [6]).sort().values + torch_bridge.ops.cumprod(x, 0)
        y.cpu()
        print(metrics.counter_value("PersistentCacheMiss"))
    """
    (other := tmp_path / "other").mkdir()
    assert run_python(program, PYTHONHASHSEED="1").stdout == "1\n"
    assert run_python("\n\n" + program, cwd=other, PYTHONHASHSEED="2").stdout == "None\n"
    assert len(list((tmp_path / "cache").iterdir())) == 1
