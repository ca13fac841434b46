"""Where no library that a fix mends is installed, `enable` and `doctor` work and look for none."""

import sys

import torch
import torch_xla

import torch_bridge
from torch_bridge._cli import checks
from torch_bridge._cli.doctor import doctor
from torch_bridge._switch import all_fixes

imported: set[str] = set()


def note_import(event: str, arguments: tuple) -> None:
    if event == "import":  # whether or not it succeeds
        imported.add(arguments[0].partition(".")[0])


def main() -> None:
    sys.addaudithook(note_import)
    torch_bridge.enable()
    assert torch.full((3,), -torch.inf, device=torch_xla.device()).max().item() == -torch.inf

    # All of `doctor` takes minutes, so two stand for the fixes of torch itself.
    of_libraries = {name: fix.library for name, fix in all_fixes().items() if fix.library}
    assert of_libraries
    assert not of_libraries.keys() & checks.subjects().keys(), "a library is installed"
    assert doctor(["amax", "module_to"], every_dtype=False, every_row=True, report=None)
    assert not imported & {library.name for library in of_libraries.values()}


if __name__ == "__main__":  # `doctor` spawns a process
    main()
