"""Every JAX binding under SPMD on four CPU devices, forward and backward, beside stock torch_xla.

The partitioner aborts the process on what it cannot do, so the test runs this file as a program.
To check a few ops, run this file with their names, such as `topk max_pool`.
"""

import functools
import math
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_bridge
from torch_bridge._dispatch.rules import fixes_used
from torch_bridge._fixes.libraries.vision_ops import TORCHVISION
from torch_bridge._switch import all_fixes

SHAPE = (8, 4, 16, 12)
SHARDED_AXES = {"batch": 0, "height": 2}
EXPECTED_GATHERS = {
    # Along the sharded axis `topk` gathers the indices that it found, one from each device here.
    "topk:2 by height": 8 * 4 * 4 * 12,
    # It counts along the whole mask. Stock's cannot be sharded at all.
    **{f"masked_scatter by {label}": math.prod(SHAPE) for label in SHARDED_AXES},
}


def like(x, *shape):
    """A tensor that every device holds whole."""
    return torch.linspace(0.5, 1.5, math.prod(shape)).view(shape).to(x.device)


def eye(x):
    return torch.eye(4).to(x.device)


def longs(x, *values):
    return torch.tensor(values).to(x.device)


def classes(x, count):
    return (x.detach() * 64).long().abs().clamp(max=count - 1)


def rows(x):
    """A matrix whose rows are the batch and whose columns are the height."""
    return x[:, 0, :, 0]


def each(names, call):
    homes = F, torch, torch.special
    ops = {n: next(getattr(h, n) for h in homes if hasattr(h, n)) for n in names.split()}
    return {name: functools.partial(call, op) for name, op in ops.items()}


def along_both(names, call=lambda op, x, dim: op(x, dim)):
    """Along an axis that is never sharded, and along one that can be."""
    return {
        f"{name}:{dim}": program
        for dim in (3, 2)
        for name, program in each(names, lambda op, x, y, dim=dim: call(op, x, dim)).items()
    }


def together(programs):
    """One graph for ops that have no reason to communicate."""
    return lambda x, y: [program(x, y) for program in programs.values()]


def scattering(dim, reduce, **options):
    return lambda x, y: x.scatter_reduce(dim, classes(y, SHAPE[dim]), y, reduce, **options)


def bagging(mode):
    return lambda x, y: F.embedding_bag(
        longs(x, 1, 7, 3, 0, 7), rows(x), longs(x, 0, 1, 3), mode=mode
    )


def in_half(x, y):
    x, y = x.detach().half(), y.detach().half().abs() + 1
    return [
        (F.leaky_relu(x), x.addcmul(x, y), x.addcdiv(x, y), x.where(x > 0, y.float())),
        (x.float().fmod(y), y.sum(2), y.mean(2), x.softmax(2), x.log_softmax(2)),
    ]


def complex_numbers(x, y):
    z = torch.complex(x, y).conj_physical() * torch.polar(x, y)
    return z.abs(), z.angle().detach(), z.isnan(), z.isinf()


def ctc(x, y):
    labels = classes(y[:, 0, 0, :3], 11) + 1
    return F.ctc_loss(x[:, 0].transpose(0, 1).log_softmax(2), labels, [16] * 8, [3] * 8)


SPECIAL = "lgamma digamma exp2 i0 erfcx log_ndtr ndtri entr"
UNARY = """celu elu erfc gelu hardsigmoid hardswish hardtanh isinf isnan isneginf isposinf
    leaky_relu logsigmoid nan_to_num relu selu signbit softshrink"""
BINARY = """atan2 copysign div eq fmax fmin fmod hypot logaddexp logaddexp2 lt maximum minimum mul
    remainder"""
PROGRAMS = {
    "unary": together(each(UNARY, lambda op, x, y: op(x))),
    "binary": together(each(BINARY, lambda op, x, y: op(x, y))),
    "special": together(each(SPECIAL, lambda op, x, y: op(x.sigmoid()))),
    "polygamma": lambda x, y: x.sigmoid().polygamma(2),
    "half": in_half,
    "complex": complex_numbers,
    "bits": lambda x, y: [x.detach().view(torch.int32), x.detach().frexp(), x.round(decimals=0)],
    "elementwise": lambda x, y: [
        (x.addcdiv(x, y), x.addcmul(x, y), x.lerp(y, 0.25), x.clamp(-1, 1), x.where(y > 0, y)),
        (x.abs() ** y, x.xlogy(y.abs()), x.sigmoid().logit(), (x / 8).erfinv()),
        (F.threshold(x, 0.5, 2), (x // y).detach(), x.detach().heaviside(y.detach())),
        (x.detach().nextafter(y.detach()), classes(x, 9) << classes(y, 9), classes(x, 9) & 5),
    ],
    **along_both("amax amin argmax argmin count_nonzero logsumexp max mean min nansum prod sum"),
    **along_both("std var std_mean var_mean softmax log_softmax norm", lambda f, x, d: f(x, dim=d)),
    **along_both("cummax cummin cumprod cumsum logcumsumexp median nanmedian sort"),
    **along_both("aminmax", lambda op, x, dim: op(x.detach(), dim=dim)),
    **along_both("topk kthvalue", lambda op, x, dim: op(x, 3, dim)),
    # Along a sharded axis, the gradient of `topk` aborts on stock torch_xla too.
    "topk:2": lambda x, y: x.detach().topk(3, 2),
    "topk:smallest": lambda x, y: rows(x).detach().topk(2, largest=False),
    "whole": lambda x, y: [x.max(), x.min(), x.argmax(), x.sum(), x.var(), x.norm()],
    "median:whole": lambda x, y: x.median(),
    "equal": lambda x, y: torch.tensor(x.equal(y)),
    "trace": lambda x, y: rows(x).trace(),
    "searchsorted": lambda x, y: torch.searchsorted(x.detach().abs().cumsum(3), y.detach()),
    "bucketize": lambda x, y: torch.bucketize(x.detach(), like(x, 5)),
    "isin": lambda x, y: torch.isin(classes(x, 99), longs(x, 1, 5, 60)),
    "max_pool:tiles": lambda x, y: F.max_pool2d(x, 2),
    "max_pool:overlaps": lambda x, y: F.max_pool2d(x, 3, 2, 1),
    "max_pool:ceil": lambda x, y: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "max_pool:gaps": lambda x, y: F.max_pool2d(x, 2, 3),
    "max_pool:uneven": lambda x, y: F.max_pool2d(x[:, :, :12], 2),
    "max_pool:wide": lambda x, y: F.max_pool2d(x, 5, 1, 2),
    "max_pool:dilated": lambda x, y: F.max_pool2d(x, 3, 2, 1, 2),
    "max_pool:float64": lambda x, y: F.max_pool2d(x.double(), 3, 2, 1),
    "max_pool:3d": lambda x, y: F.max_pool3d(x[:, None], 3, 2, 1),
    "max_pool:scattered": lambda x, y: F.max_pool2d(x, (3, 17), 2, (1, 8)),
    "adaptive_max_pool:3d": lambda x, y: F.adaptive_max_pool3d(x[:, None], 3),
    "adaptive_max_pool:even": lambda x, y: F.adaptive_max_pool2d(x, 4),
    "adaptive_max_pool:uneven": lambda x, y: F.adaptive_max_pool2d(x, 5),
    "avg_pool:tiles": lambda x, y: F.avg_pool2d(x, 2),
    "avg_pool:overlaps": lambda x, y: F.avg_pool2d(x, 3, 2, 1),
    "avg_pool:ceil": lambda x, y: F.avg_pool2d(x, 3, 2, 1, True, False),
    "avg_pool:gaps": lambda x, y: F.avg_pool2d(x, 2, 3),
    "avg_pool:3d": lambda x, y: F.avg_pool3d(x[:, None], 3, 2, 1),
    "adaptive_avg_pool": lambda x, y: F.adaptive_avg_pool2d(x.detach().half(), 4),
    **{
        f"upsample_{mode}:{scale}": lambda x, y, mode=mode, scale=scale: F.interpolate(
            x, scale_factor=scale, mode=mode
        )
        for mode in ("nearest", "bilinear")
        for scale in (2, 0.75)
    },
    "resizing": lambda x, y: [
        F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
        F.adaptive_avg_pool2d(x, 5),
    ],
    "resizing:others": lambda x, y: [
        F.interpolate(x, scale_factor=1.5, mode="nearest-exact"),
        F.interpolate(x[..., 0], scale_factor=1.5, mode="linear"),
        F.interpolate(x[:, None], scale_factor=1.5, mode="trilinear"),
    ],
    "grid_sample": lambda x, y: F.grid_sample(x, y[:, 0, :, :4].unflatten(2, (2, 2)), "nearest"),
    "unfold": lambda x, y: [x.unfold(2, 3, 2), F.fold(F.unfold(x, 3), SHAPE[2:], 3)],
    "mask_assignment": lambda x, y: x.index_put([y > 0], like(x)),
    "fft": lambda x, y: torch.view_as_real(torch.fft.rfft2(x)),
    "others": lambda x, y: [F.glu(x), x.renorm(2, 0, 1), F.huber_loss(x, y), x.sinc()],
    "prelu": lambda x, y: [F.prelu(x, like(x, 4)), torch.special.xlog1py(x, y.abs())],
    "channel_shuffle": lambda x, y: F.channel_shuffle(x, 2),
    "weight_norm": lambda x, y: torch._weight_norm(x, like(x, 8, 1, 1, 1)),
    "masked_scatter": lambda x, y: x.masked_scatter(y > 0, like(x, *SHAPE)),
    "scatter": lambda x, y: x.detach().scatter(3, classes(y, 12), 1.0, reduce="add"),
    "as_strided": lambda x, y: x.detach().as_strided_scatter(like(x, 2, 2), (2, 2), (6, 3)),
    "histc": lambda x, y: x.detach().histc(4, -1, 1),
    "mode": lambda x, y: classes(x, 9).mode(3).values,
    "nonzero_static": lambda x, y: (x > 0).nonzero_static(size=9),
    "ctc_loss": ctc,
    "pad:reflect": lambda x, y: F.pad(x, (1, 2, 2, 2), "reflect"),
    "pad:replicate": lambda x, y: F.pad(x, (1, 2, 2, 2), "replicate"),
    "pad:3d": lambda x, y: [F.pad(x[:, None], (1,) * 6, mode) for mode in ("reflect", "replicate")],
    "pixel_shuffle": lambda x, y: F.pixel_shuffle(x, 2),
    "diagonal": lambda x, y: x.diagonal(1, 1, 3),
    "repeat": lambda x, y: x.repeat(1, 2, 1, 1),
    "layer_norm": lambda x, y: F.layer_norm(x, [12], like(x, 12), like(x, 12)),
    "group_norm": lambda x, y: F.group_norm(x, 2, like(x, 4), like(x, 4)),
    "batch_norm": lambda x, y: F.batch_norm(x, like(x, 4), like(x, 4), like(x, 4), training=True),
    "convolution": lambda x, y: F.conv2d(x, like(x, 2, 4, 3, 3), padding=1),
    "matmul": lambda x, y: rows(x).half() @ like(x, 16, 3).half(),
    "addmm": lambda x, y: like(x, 3).addmm(rows(x), like(x, 16, 3), beta=0.5),
    "baddbmm": lambda x, y: y[:, 0].baddbmm(x[:, 0], like(x, 8, 12, 12), beta=0.5),
    "addmv": lambda x, y: like(x, 8).addmv(rows(x), like(x, 16)),
    "addr": lambda x, y: rows(x).addr(like(x, 8), like(x, 16)),
    "vdot": lambda x, y: x[:, 0, 0, 0].vdot(y[:, 0, 0, 0]) + x[0, 0, :, 0].vdot(y[0, 0, :, 0]),
    "cross": lambda x, y: x[..., :3].cross(y[..., :3], 3),
    "slogdet": lambda x, y: torch.linalg.slogdet(x.detach().movedim(2, 1)[..., :4] + 9 * eye(x)),
    "det": lambda x, y: (x.movedim(2, 1)[..., :4] / 9 + eye(x)).det(),
    "solve": lambda x, y: torch.linalg.solve(
        x.movedim(2, 1)[..., :4] + 9 * eye(x).flip(0), y.movedim(2, 1)
    ),
    "draws": lambda x, y: torch._sample_dirichlet(x.detach().exp()).sum(3),
    "draw_gradients": lambda x, y: [
        torch._standard_gamma_grad(x.detach().exp(), y.detach().sigmoid() / 8),
        torch._dirichlet_grad(y.detach().sigmoid() / 8, x.detach().exp(), x.detach().exp() + 2),
    ],
    "fake_quantize": lambda x, y: torch.fake_quantize_per_channel_affine(
        x, like(x, 4) / 8, longs(x, 0, 1, 2, 3).int(), 1, -8, 7
    ),
    "svd": lambda x, y: torch.linalg.svdvals(x.detach()[:, 0, :, :2]),
    "cdist": lambda x, y: torch.cdist(rows(x), like(x, 3, 16), 3),
    "pdist": lambda x, y: F.pdist(rows(x)),
    "nll_loss": lambda x, y: F.nll_loss(rows(x), classes(y[:, 0, 0, 0], 16), like(x, 16)),
    "nll_loss:2d": lambda x, y: F.nll_loss(x, classes(y[:, 0], 4), like(x, 4)),
    **each("mse_loss smooth_l1_loss", lambda op, x, y: op(x, y)),
    **each(
        "binary_cross_entropy binary_cross_entropy_with_logits",
        lambda op, x, y: op(x.sigmoid(), y.detach().sigmoid()),
    ),
    "scatter_reduce:sum": scattering(3, "sum"),
    "scatter_reduce:height": scattering(2, "sum"),
    "scatter_reduce:amax": scattering(1, "amax"),
    "scatter_reduce:mean": scattering(3, "mean", include_self=False),
    "scatter_reduce:corner": lambda x, y: x.detach().scatter_reduce(
        3, classes(y[:, :2, :, :5], 12), y.detach(), "amin"
    ),
    "index_reduce": lambda x, y: x.index_reduce(1, longs(x, 0, 3, 3, 1), y, "amax"),
    "embedding": lambda x, y: F.embedding(longs(x, 1, 7, 3), rows(x)),
    **{f"embedding_bag:{mode}": bagging(mode) for mode in ("mean", "max")},
    "segment_reduce": lambda x, y: torch.segment_reduce(x, "max", lengths=longs(x, 3, 1, 4)),
}


def detecting(x, y):
    from torchvision import ops

    boxes = torch.tensor([[7, 1, 2.5, 9, 14], [2, 0, 0, 5, 30]]).to(x.device)
    return [
        (ops.roi_align(x, boxes, 2), ops.roi_align(torch.cat([x, y], 1), boxes, 2, 1.0, 2)),
        (ops.roi_pool(x, boxes, 2), ops.deform_conv2d(x, y, like(x, 2, 4, 1, 1))),
    ]


if TORCHVISION.is_known():
    PROGRAMS["detection"] = detecting


def with_gradients(program, x, y):
    x, y = x.requires_grad_(), y.requires_grad_()
    results = tree_leaves(program(x, y))
    if smooth := [result for result in results if result.requires_grad]:
        cotangents = [result.detach().tanh() for result in smooth]
        results += torch.autograd.grad(smooth, (x, y), cotangents, allow_unused=True)
    return [result.detach() for result in results if result is not None]


def run_sharded(program, inputs, axis, dump):
    """The results, and how many elements were all-gathered.

    That is infinite if an op ran on the host, or if the graph is one that has run before.
    """
    import torch_xla
    from torch_xla.debug import metrics
    from torch_xla.distributed import spmd

    sharded = [x.to(torch_xla.device()) for x in inputs]
    for x in sharded:
        spec = tuple("split" if other == axis else None for other in range(x.ndim))
        spmd.mark_sharding(x, spmd.get_1d_mesh("split"), spec)
    metrics.clear_counters()
    results = with_gradients(program, *sharded)
    torch_xla.sync(wait=True)
    compiled = list(dump.glob("*SyncTensors*after_optimizations.txt"))
    on_host = set(metrics.executed_fallback_ops()) - {"aten::item", "aten::_local_scalar_dense"}
    gathered = math.inf if on_host or not compiled else 0
    for path in compiled:
        for shapes in re.findall(r"= (.*?) all-gather\(", path.read_text()):
            for shape in re.findall(r"\[([\d,]+)\]", shapes):
                gathered += math.prod(map(int, shape.split(",")))
    results = [result.cpu() for result in results]
    for path in dump.iterdir():
        path.unlink()
    return results, gathered


def problems_of(program, inputs, axis, dump, expected):
    with torch_bridge.enabled():
        results, ours = run_sharded(program, inputs, axis, dump)
    wanted = with_gradients(program, *(x.clone() for x in inputs))
    for got, want in zip(results, wanted, strict=True):
        try:
            # Sharding changes the order of sums.
            margins = {"rtol": 1e-4, "atol": 1e-4} if want.dtype == torch.float32 else {}
            torch.testing.assert_close(got, want, **margins)
        except AssertionError as error:
            yield " ".join(str(error).split())
    if ours > expected:
        try:
            _, stock = run_sharded(program, inputs, axis, dump)
        except (RuntimeError, ValueError):
            stock = 0  # with nothing to compare with, no gather is excused
        if ours > stock:
            yield f"all-gathers {ours} elements, and stock {stock}"


def main(names, dump):
    os.environ["CPU_NUM_DEVICES"] = "4"
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"  # or else every compile warns about the partitioner
    # Only the partitioner is under test, so the machine code need not be good.
    os.environ["XLA_FLAGS"] = (
        f"--xla_dump_to={dump} --xla_dump_hlo_as_text --xla_backend_optimization_level=0 "
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
    import torch_xla

    torch_xla.runtime.use_spmd()
    torch_xla.device()
    torch.manual_seed(0)
    # No two values are equal and none is 0, so every index and gradient is defined.
    count = math.prod(SHAPE)
    inputs = [(torch.randperm(count).view(SHAPE) + 0.5 - count / 2) / 2048 for _ in range(2)]
    failed, used = False, fixes_used
    for name, program in PROGRAMS.items():
        if names and name not in names and name.partition(":")[0] not in names:
            continue
        for label, axis in SHARDED_AXES.items():
            case = f"{name} by {label}"
            print(f"{case}:", end=" ", flush=True)  # names the op that aborts
            problems = list(problems_of(program, inputs, axis, dump, EXPECTED_GATHERS.get(case, 0)))
            print("; ".join(problems) or "ok", flush=True)
            failed |= bool(problems)
    lowered = {n for n, fix in all_fixes().items() for b in fix.bindings if b.kind == "lower"}
    if not names and lowered - used:
        return f"no program reaches {sorted(lowered - used)}"
    return failed


@pytest.mark.slow
def test_no_op_aborts_differs_from_the_cpu_or_gathers_more_than_stock(run_python):
    lines = run_python([__file__]).stdout.splitlines()
    assert len(lines) == len(PROGRAMS) * len(SHARDED_AXES)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1:], Path(folder)))
