"""What shows only in a new process: start-up, exit and threads."""

import pytest

from torch_bridge._runtime import libtpu_flags

PRELUDE = """
    import math, torch, torch_bridge
    INF, NAN = math.inf, math.nan
"""


def test_start_up_and_exit_are_quiet_and_start_no_backend(run_python):
    done = run_python(
        PRELUDE
        + """
    import os, sys
    assert "torch_xla" not in sys.modules and "XLA_FLAGS" not in os.environ
    torch_bridge.enable()
    import jax, torch_xla
    assert not torch_xla._XLAC._xla_runtime_is_initialized()

    x = torch.tensor([NAN, INF, -INF]).to(torch_xla.device())
    assert x.nan_to_num(nan=-INF, posinf=INF, neginf=-INF).tolist() == [-INF, INF, -INF]
    assert torch_bridge.ops.saturating_cast(x, torch.int64).tolist() == [0, 2**63 - 1, -(2**63)]
    assert not jax._src.xla_bridge.backends_are_initialized() and not jax.config.jax_enable_x64

    torch_bridge.disable()  # the plugin's own max now keeps NaN too
    assert torch.maximum(x, x.flip(0)).isnan().tolist() == [True, False, True]

    # Python empties the modules that are still held at exit, and only then ends our patches.
    import ctypes
    torch_bridge.enable()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(sys.modules.values())))
    """,
        JAX_PLATFORMS="",
    )
    assert done.stdout + done.stderr == ""


@pytest.mark.slow
def test_switching_while_another_thread_steps(run_python):
    done = run_python(
        PRELUDE
        + """
    import concurrent.futures, threading, torch_xla
    x, stop = torch.tensor([NAN, 1.0]).to(torch_xla.device()), threading.Event()

    def step():
        seen = set()
        while not (stop.is_set() and seen):
            seen.add(x.nan_to_num().relu().amax(0).item())
        return seen

    with concurrent.futures.ThreadPoolExecutor() as pool:
        stepping = pool.submit(step)
        for _ in range(200):
            torch_bridge.enable(only=["nan_to_num", "relu", "amax"])
            torch_bridge.disable()
        stop.set()
        print(stepping.result())
    """
    )
    assert done.stdout == "{1.0}\n"


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("sys.modules['torch'] = None", "torch is not installed"),
        ("sys.modules['torch_xla'] = None", "torch_xla is not installed"),
        ("sys.path.insert(0, 'newer')", "torch 2.14.0 is not supported"),
    ],
)
def test_a_missing_or_unsupported_release_says_what_to_do(setup, message, run_python, tmp_path):
    record = tmp_path / "newer" / "torch-2.14.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: torch\nVersion: 2.14.0\n")
    done = run_python(f"import sys; {setup}; import torch_bridge; torch_bridge.enable()", status=1)
    assert done.stderr.splitlines()[-1].startswith(f"ImportError: {message}.")
    assert "pip install '.[torch]'" in done.stderr


@pytest.mark.slow
def test_export_with_a_dynamic_batch(run_python):
    done = run_python(
        PRELUDE
        + """
    from torch_xla.stablehlo import exported_program_to_stablehlo
    torch_bridge.enable()
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.ReLU(), torch.nn.LayerNorm(4))
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.ones(5).long(),), dynamic_shapes=batch)
    assert "-> tensor<?x4xf32>" in exported_program_to_stablehlo(program).get_stablehlo_text()
    print(torch.tensor([-INF]).to("xla").amax(0).item())
    """,
        EXPERIMENTAL_XLA_UNBOUNDED_DYNAMISM="1",
    )
    assert done.stdout == "-inf\n"


@pytest.mark.slow
def test_running_out_of_memory_raises(run_python):
    done = run_python(
        PRELUDE
        + """
    torch_bridge.enable()
    for read in torch.Tensor.cpu, torch.Tensor.item, torch.unique:
        try:
            read(torch.rand([1024] * 5, device="xla").sum())
        except RuntimeError as error:
            print("Out of memory" in str(error))
    """
    )
    assert done.stdout.split() == ["True"] * 3


BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


@pytest.mark.parametrize("first", ["", "import jax"])
@pytest.mark.parametrize(
    ("users", "wanted"), [("--other", "false"), (f"--other {BARRIER}=true", "true")]
)
def test_the_launch_barrier_is_off_unless_the_user_set_it(first, users, wanted, run_python):
    done = run_python(
        f"""
        import os, runpy
        {first}
        runpy.run_path({libtpu_flags.__file__!r})["import_jax"]()
        print(os.environ["LIBTPU_INIT_ARGS"])
        """,
        JAX_FORCE_TPU_INIT="1",  # JAX sets its flags as on a TPU machine, and starts no backend
        LIBTPU_INIT_ARGS=users,
    )
    assert done.stdout.split() == ["--other", f"{BARRIER}={wanted}"]
