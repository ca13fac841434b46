import gc
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import jax
import pytest

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["JAX_PLATFORMS"] = "cpu"
jax.config.update("jax_platforms", "cpu")

OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # The plugin's default, which drops NaN in max and min. The fixes must not need the other.
    flags = "--xla_cpu_enable_fast_min_max=true --xla_llvm_disable_expensive_passes=true"
    if config.option.markexpr == "not slow":  # compiling is most of these tests' time
        flags += " --xla_backend_optimization_level=0"
    if importlib.util.find_spec("torch_xla"):
        # torch_xla's XLA reads its flags as it starts. The newest JAX's may not know these.
        os.environ["XLA_FLAGS"] = f"{flags} {OLDER_EMITTERS}"
        import torch
        import torch_xla

        # A CPU backward before the XLA device exists makes every later XLA backward fail.
        torch.ones(2, device=torch_xla.device()).cpu()
    os.environ["XLA_FLAGS"] = flags


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """A new process takes seconds to import torch and JAX."""
    for item in items:
        if "run_python" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or else each full collection walks all that torch and JAX have imported


@pytest.fixture(autouse=True)
def _examples_end_disabled(request):
    yield
    if isinstance(request.node, pytest.DoctestItem) and "torch_bridge" in sys.modules:
        sys.modules["torch_bridge"].disable()


@pytest.fixture(scope="session")
def device():
    import torch_xla

    return torch_xla.device()


@pytest.fixture
def fixes():
    import torch_bridge

    with torch_bridge.enabled():
        yield


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def run_python(tmp_path):
    """Run a program in a new process, with no XLA flags, and give what it printed."""

    def run(program, *, status=0, cwd=tmp_path, **variables):
        env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        env |= {"PYTHONPATH": str(Path(__file__).parent), **variables}
        if isinstance(program, str):
            (cwd / "program.py").write_text(textwrap.dedent(program))
            program = ["program.py"]
        done = subprocess.run(
            [sys.executable, *program], cwd=cwd, env=env, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
