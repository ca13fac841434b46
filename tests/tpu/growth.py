"""Find intermediates that dwarf an op's operands and results, in graphs for a TPU at real sizes.

python -m tests.tpu.growth [NAME ...]
"""

import math
import re
import sys

from .pretence import pretend  # isort: skip (first, as it sets XLA's flags)

import torch
import torch.nn.functional as F
import torch_xla
from torch_xla.debug import metrics

import torch_bridge

from .detection import AT_REAL_SIZES

LIMIT = 64
VOCABULARY, EDGES, NODES = 128_256, 1_000_000, 100_000
TOKENS, EXPERTS, WIDTH, HIDDEN = 16_384, 32, 2880, 5760


def of(dtype):
    return lambda *shape: (shape, dtype)


floats, halves, longs, ints, bools = map(
    of, (torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.bool)
)
LOGITS, PLACES = floats(8, VOCABULARY), longs(8, VOCABULARY)


def top_p(logits):
    ranked, places = logits.sort(descending=True)
    dropped = ranked.softmax(1).cumsum(1) > 0.9
    return logits.masked_fill(dropped.scatter(1, places, dropped), -torch.inf)


def reducing(reduce):
    return lambda x, index, source: x.scatter_reduce(0, index, source, reduce, include_self=False)


def bags(mode):
    return lambda table, indices, offsets: F.embedding_bag(indices, table, offsets, mode=mode)


# A function and its operands. Nothing is executed, so the sizes cost nothing.
CASES = {
    "top-p": (top_p, LOGITS),
    "scatter of a number": (lambda x, i: x.scatter(1, i, 0.0), LOGITS, longs(8, 4096)),
    "scatter of one row": (lambda x, i: x.scatter(1, i, 1.0), floats(NODES, 8), longs(1, EDGES)),
    "scatter_add": (lambda x, i, s: x.scatter_add(1, i, s), LOGITS, PLACES, LOGITS),
    "gather": (lambda x, i: x.gather(1, i), LOGITS, longs(4, VOCABULARY)),
    "topk": (lambda x: x.topk(1000).values, LOGITS),
    "median": (lambda x: x.median(1).values, LOGITS),
    "mode": (lambda x: x.mode(1).values, PLACES),
    "cummax": (lambda x: x.cummax(1).values, LOGITS),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), LOGITS),
    "multinomial": (lambda x: torch.multinomial(x, 4096), LOGITS),
    "isin": (torch.isin, longs(VOCABULARY), longs(4096)),
    "searchsorted": (torch.searchsorted, LOGITS, floats(8, 4096)),
    "cross_entropy": (F.cross_entropy, floats(4096, VOCABULARY), longs(4096)),
    "embedding": (lambda x, i: F.embedding(i, x), floats(VOCABULARY, WIDTH), longs(TOKENS)),
    **{
        f"embedding_bag, {mode}": (bags(mode), floats(VOCABULARY, 64), longs(EDGES), longs(NODES))
        for mode in ("mean", "max")
    },
    **{
        f"scatter_reduce, {reduce}": (reducing(reduce), floats(NODES), longs(EDGES), floats(EDGES))
        for reduce in ("sum", "mean", "amax")
    },
    "scatter_reduce, few slots": (reducing("mean"), floats(1000), longs(EDGES), floats(EDGES)),
    "scatter_reduce, rows": (
        reducing("amax"),
        *(floats(NODES, 64), longs(EDGES, 64), floats(EDGES, 64)),
    ),
    "index_reduce": (
        lambda x, i, s: x.index_reduce(0, i, s, "amax"),
        *(floats(NODES, 64), longs(EDGES), floats(EDGES, 64)),
    ),
    "put": (torch.put, floats(NODES), longs(EDGES), floats(EDGES)),
    "masked_scatter": (torch.masked_scatter, floats(EDGES), bools(EDGES), floats(EDGES)),
    "histc": (lambda x: x.detach().histc(NODES), floats(EDGES)),
    "bucketize": (torch.bucketize, floats(EDGES), floats(4096)),
    "bucketize, few boundaries": (torch.bucketize, floats(EDGES), floats(256)),
    "nonzero_static": (lambda x: x.nonzero_static(size=NODES), bools(EDGES)),
    "repeat_interleave": (lambda x: torch.repeat_interleave(x, output_size=EDGES), longs(NODES)),
    "resizing a line": (lambda x: F.interpolate(x, 4000, mode="linear"), floats(1, 1, 4096)),
    "cdist": (lambda x: torch.cdist(x, x, 1).detach(), floats(4096, 256)),
    "cdist, backward": (lambda x: torch.cdist(x, x, 1), floats(4096, 256)),
    "experts": (
        torch._grouped_mm,
        *(halves(TOKENS, WIDTH), halves(EXPERTS, WIDTH, HIDDEN), ints(EXPERTS)),
    ),
    **AT_REAL_SIZES,
}
# Stricter limits. The experts' weights are just under half of the operands and results.
LIMITS = {"experts": 0.5} | {name: 1 for name in AT_REAL_SIZES if name != "nms"}
# Over the limit, and no further than on stock, which the check traces too. Stock must keep these
# on the device, or it would run them.
AS_ON_STOCK = {"cdist"}
# Over the limit: by how much at most, and why that stands.
EXCUSED = {
    "bucketize, few boundaries": (128, "selecting among 256 entries spares a gather of each"),
    "cdist, backward": (256, "it sums over the differences that stock's forward pass has too"),
}


def growth(fn, *specs):
    """The largest array of both passes, over the elements of all operands and results."""
    operands = [torch.zeros(shape, dtype=dtype, device="xla") for shape, dtype in specs]
    floating = [x.requires_grad_() for x in operands if x.is_floating_point()]
    results = [result := fn(*operands)]
    if result.requires_grad:
        results += torch.autograd.grad(result, floating, result.detach())
    graph = torch_xla._XLAC._get_xla_tensors_hlo(results)
    assert not metrics.metric_data("ExecuteTime"), "a case was executed"
    shapes = set(re.findall(r"\w\[([\d,]+)\]\{", graph))
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    return largest / sum(x.numel() for x in (*operands, *results))


def verdict(name):
    """The growth, and what is wrong with it."""
    with torch_bridge.enabled():
        found = growth(*CASES[name])
    limit = LIMITS.get(name, LIMIT)
    if name in AS_ON_STOCK or name in EXCUSED:
        if found <= limit:
            return found, "needs no excuse"
        limit = EXCUSED[name][0] if name in EXCUSED else growth(*CASES[name])
    return found, f"over {limit:g}" if found > limit else ""


def main():
    pretend()
    verdicts = {name: verdict(name) for name in sys.argv[1:] or CASES}
    print("| Case | Growth | Problem |\n| --- | ---: | --- |")
    for name, (found, problem) in verdicts.items():
        print(f"| {name} | {found:,.2f} | {problem} |")
    return any(problem for _, problem in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
