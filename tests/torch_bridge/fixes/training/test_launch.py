"""The replicas that `torch_xla.launch` starts."""

import pickle

import pytest

import torch_bridge
from torch_bridge._runtime.state import replica_task
from torch_bridge._switch import active_fixes


def test_a_task_brings_the_choice_of_fixes():
    with torch_bridge.enabled(only=["amax", "sort"], skip="while_loop"):
        chosen, task = active_fixes(), pickle.dumps(replica_task(print))
    with torch_bridge.enabled(only=[]):
        pickle.loads(task)
        assert active_fixes() == chosen


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_replicas_have_the_parents_fixes_and_their_own_seeds(run_python, start_method):
    program = f"""
        import threading
        import torch, torch_bridge, torch_xla

        together, draws = threading.Barrier(2, timeout=100), {{}}

        def draw():
            return torch.rand(4, device=torch_xla.device()).tolist()

        def work(index):
            x = torch.full((2,), -torch.inf).to(torch_xla.device())
            assert x.amax(0).item() == -torch.inf
            assert x.neg().amin(0).item() != torch.inf

            torch.manual_seed(index)
            together.wait()
            draws[index] = [draw(), draw()]
            together.wait()
            assert draws[0] != draws[1]

            torch.manual_seed(index)
            together.wait()
            with torch.random.fork_rng(enabled=index == 0):
                together.wait()
                draw()
                together.wait()
            together.wait()
            assert draw() == draws[index][index]

        if __name__ == "__main__":
            torch_bridge.enable(skip="amin")
            torch_xla.launch(work, start_method={start_method!r})
    """
    run_python(program, CPU_NUM_DEVICES="2")
