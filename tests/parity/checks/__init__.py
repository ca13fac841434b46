"""The checks. Each is a module with `COLUMNS`.

The order in which a column draws from its generators decides its trials. Change it, and the seeds
in known_faults.tsv and the published figures no longer hold.
"""

import functools
import importlib

from ..cells import Cell


def cells_of(check: str) -> list[Cell]:
    """Imports the check only now, because OpInfo takes seconds and the models do not need it."""
    columns = importlib.import_module(f".{check}", __name__).COLUMNS
    return [
        Cell(check, name, column, functools.partial(draw, subject))
        for column, (subjects, draw) in columns.items()
        for name, subject in subjects.items()
    ]
