"""Which StableHLO ops, in which dtypes, a TPU is known to take or to refuse."""

import re
from pathlib import Path

# The TPU compiler refused these, or aborted on them. "*" stands for any op.
REJECTED = {
    ("*", "complex<f64>"),
    ("bitcast_convert", "f64"),
    ("reduce_precision", "f64"),
    *((op, dtype) for op in ("dot_general", "reduce_window:tuple") for dtype in ("i64", "ui64")),
    ("reduce_window:tuple", "f64"),
}
# The dtypes that JAX tests on a TPU: `supported_dtypes` in jax/_src/test_util.py.
NATIVE = {"i1", "i8", "i16", "i32", "ui8", "ui16", "ui32", "bf16", "f16", "f32", "complex<f32>"}


def vouches_for(source, dtype):
    return source == "compiled" or (
        bool(source) and dtype in (*NATIVE, *re.findall(r"[\w<>]+", source))
    )


def entries():
    lines = Path(__file__).with_name("accepted.tsv").read_text().splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return [(op, dtype, source) for op, dtypes, source in rows for dtype in dtypes.split()]


def objections(pairs):
    known = {(op, dtype) for op, dtype, source in entries() if vouches_for(source, dtype)}
    for op, dtype in sorted(pairs):
        if {(op, dtype), ("*", dtype)} & REJECTED:
            yield f"{op} of {dtype} is rejected by the TPU compiler"
        elif (op, dtype) not in known:
            yield f"{op} of {dtype} is not in accepted.tsv"
