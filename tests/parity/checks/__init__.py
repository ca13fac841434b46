"""The four checks, and the columns of each.

The order in which a column draws from its generators decides its trials. Change it, and the seeds
in known_faults.tsv and the published figures no longer hold.
"""

import functools

from ..cells import Cell
from . import models, modes, sweep, wide

CHECKS = {
    "sweep": sweep.COLUMNS,
    "wide": wide.COLUMNS,
    "modes": modes.COLUMNS,
    "models": models.COLUMNS,
}
COLUMNS = {name: column for columns in CHECKS.values() for name, column in columns.items()}


def cells_of(column: str) -> list[Cell]:
    subjects, draw = COLUMNS[column]
    return [Cell(name, column, functools.partial(draw, it)) for name, it in subjects.items()]
