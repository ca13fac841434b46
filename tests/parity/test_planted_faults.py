"""A fault planted in a small model, or in the harness, must fail the command."""

# Stands in for transformers' architectures. `small` gets a thousandth of `large`'s gradient.
COMMAND = """
    import runpy, sys, types, torch
    from tests.parity.checks import models

    class Model(torch.nn.Module):
        def __init__(self, tenfold):
            super().__init__()
            for name, size in {"large": 2, "small": 2, "empty": 0}.items():
                setattr(self, name, torch.nn.Parameter(torch.ones(size)))
            self.tenfold = tenfold

        def forward(self, x):
            for name in self.tenfold if x.is_xla else []:
                getattr(self, name).register_hook(lambda gradient: gradient * 10)
            loss = (x * (self.large + self.small / 1000)).sum() + self.empty.sum()
            return types.SimpleNamespace(loss=loss)

    def run(arguments):
        sys.argv[1:] = ["models", *arguments.split()]
        runpy.run_module("tests.parity", run_name="__main__")
"""


def unexpected(done):
    return dict(line.split("\ttrain\t") for line in done.stdout.splitlines() if "\t" in line)


def test_a_tenfold_gradient_fails_the_run(run_python):
    planted = """
    tenfold = {"llama": [], "bert": ["large", "small"], "gpt2": ["small"]}
    models.model_and_inputs = lambda name: (Model(tenfold[name]), {"x": torch.ones(2)})
    run("--only ours --ops llama|bert|gpt2")
    """
    done = run_python(COMMAND + planted, status=1)
    assert "| `models` | 0 | 1 of 3 |" in done.stdout
    assert "wrong: output 1[0] is 10.0, CPU 1.0" in unexpected(done)["bert"]
    assert "wrong: output 2[0]" in unexpected(done)["gpt2"]


def test_an_exception_in_the_harness_fails_even_a_run_of_stock(run_python):
    """One is raised as the trials are drawn, and one in a trial, where the CPU may refuse."""
    planted = """
    def build(name):
        if name == "gpt2":
            models._scaled = models._count_parameters  # which takes other arguments
        return {"bit": Model([]), "gpt2": Model([])}[name], {"x": torch.ones(2)}

    models.model_and_inputs = build
    run("--only stock --ops bert|bit|gpt2")
    """
    done = run_python(COMMAND + planted, status=1)
    assert "| `models` | 0 | 1 of 3 |" in done.stdout
    assert unexpected(done)["bert"].startswith("[harness] KeyError")
    assert unexpected(done)["gpt2"].startswith("[harness] TypeError")
