import linecache
import re

import pytest

import torch_bridge
from torch_bridge._diagnostics.run.usage import Usage


@pytest.fixture
def report_of():
    """The report of a program by heading, with the code of each line in place of its number.

    Only the guards are on by default, so no fix takes a planted cause away.
    """

    def code(found):
        return f"<{linecache.getline(found[1], int(found[2])).strip()}>"

    def report_of(program, only=("read_back",)):
        with Usage() as usage, torch_bridge.enabled(only):
            program()
            text = re.sub(r"(\S+test_\w+\.py):(\d+)", code, usage.report())
        sections = (part.partition(":") for part in re.split(r"\n(?=\S)", text))
        return {name: [*map(str.strip, rest.splitlines())] for name, _, rest in sections}

    return report_of
