"""Which StableHLO ops, in which dtypes, a TPU is known to take or to refuse."""

from pathlib import Path

# The TPU compiler refused these, or aborted on them. "*" stands for any op.
REJECTED = {
    ("*", "complex<f64>"),
    ("bitcast_convert", "f64"),
    ("reduce_precision", "f64"),
    *((op, dtype) for op in ("dot_general", "reduce_window:tuple") for dtype in ("i64", "ui64")),
    ("reduce_window:tuple", "f64"),
}


def accepted():
    lines = Path(__file__).with_name("accepted.tsv").read_text().splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return {(op, dtype) for op, dtypes, source in rows if source for dtype in dtypes.split()}


def objections(pairs):
    known = accepted()
    for op, dtype in sorted(pairs):
        if {(op, dtype), ("*", dtype)} & REJECTED:
            yield f"{op} of {dtype} is rejected by the TPU compiler"
        elif (op, dtype) not in known:
            yield f"{op} of {dtype} is not in accepted.tsv"
