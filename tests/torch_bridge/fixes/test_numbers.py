"""A Python number that changes makes no more graphs with the fixes than without."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.utils._pytree import tree_leaves

import torch_bridge
from binding_calls import call_of
from fix_groups import library_fixes, torch_fixes
from reference import assert_same
from torch_bridge._dispatch import schema

aten = torch.ops.aten
FACTORY = [torch.float32, None, torch.device("cpu"), None]
# torch_xla makes constants of 0 and 1, so neither is among them. An order of 2 is special too.
VALUES = {
    "float": [(0.25, 0.375), (2.5, 3.5), (-0.25, -0.375)],
    "int": [(3, 4), (-3, -4), (2, 3), (-2, -3)],
}
KINDS = {"number": ("float", "int"), "float": ("float",), "int": ("int",)}
# Integers that choose a behaviour or count something, and are no quantity.
CHOICES = ("dim", "mode", "reduction", "normalization")
# A stride, like those that come in lists, decides the shape. Stock runs this op on the host.
# So it does `roi_align`, whose ratio decides the number of samples.
# Stock leaves the interval out of its hash, and so goes on with the first that it compiled.
COMPILED_IN = {
    "_amp_update_scale_.default-growth_interval",
    "unfold.default-step",
    "unfold_copy.default-step",
    "roi_align.default-sampling_ratio",
}
# Those of optimizers, CTC and jagged tensors are varied beside their other tests, and so are the
# scales of resizing, which must agree with the size.
ELSEWHERE = r"_fused_|_ctc_|nested|padded|segment_reduce|upsample|backward"
ONES = torch.ones(4, 4)
SCALE_UPDATE = [ONES[0, :1], ONES[0, :1].int(), ONES[0, :1], 2.0, 0.5, 9]
CALLS = {
    aten._amp_update_scale.default: SCALE_UPDATE,
    aten._amp_update_scale_.default: SCALE_UPDATE,
    aten.scaled_dot_product_attention.default: [ONES, ONES, ONES, None, 0.0, False, 0.5, False],
    aten.cross_entropy_loss.default: [ONES, ONES[0].long(), None, 1, -100, 0.0],
    aten.bernoulli.p: [ONES, 0.5, None],
    aten.select.int: [ONES, 0, 2],
    aten.geometric_.default: [ONES, 0.5, None],
    aten.geometric.default: [ONES, 0.5, None],
    aten.tril_indices.default: [8, 8, 0, torch.int64, *FACTORY[1:]],
    aten.triu_indices.default: [8, 8, 0, torch.int64, *FACTORY[1:]],
    aten.fake_quantize_per_tensor_affine_cachemask.default: [ONES, 0.5, 0, -8, 7],
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: [
        *(ONES, ONES[0, :1], ONES[0, :1].int(), ONES[0, :1].long(), -8, 7)
    ],
    aten.fake_quantize_per_channel_affine_cachemask.default: [ONES, *ONES[:2], 0, -8, 7],
    aten._fake_quantize_learnable_per_tensor_affine.default: [ONES, *ONES[:2, :1], -8, 7, 1.0],
    aten._fake_quantize_learnable_per_channel_affine.default: [ONES, *ONES[:2], 0, -8, 7, 1.0],
    aten.histc.default: [ONES, 4, -4.0, 4.0],
    aten.multinomial.default: [ONES, 2, False, None],
    aten.native_dropout.default: [ONES, 0.5, True],
    aten.kaiser_window.default: [4, *FACTORY],
    aten.kaiser_window.periodic: [4, True, *FACTORY],
    aten.kaiser_window.beta: [4, True, 2.0, *FACTORY],
    aten.linspace.default: [-4.0, 4.0, 4, *FACTORY],
    **{
        getattr(op, overload): [*bounds, 4, *base, *FACTORY]
        for op, base in [(aten.linspace, []), (aten.logspace, [10.0])]
        for overload, bounds in [
            ("Tensor_Tensor", [-ONES[0, 0], ONES[0, 0]]),
            ("Tensor_Scalar", [ONES[0, 0], 4.0]),
            ("Scalar_Tensor", [4.0, ONES[0, 0]]),
        ]
    },
}


def kinds_of(op, parameter):
    if (
        parameter.name == "other" and "cross" not in op.__name__
    ):  # a number may stand for this tensor
        return KINDS["number"]
    return KINDS.get(str(parameter.real_type).removeprefix("Optional[").removesuffix("]"), ())


def bound_numbers():
    fixes = (torch_fixes() | library_fixes()).values()
    ops = {op for fix in fixes for op in fix.ops if not re.search(ELSEWHERE, str(op))}
    return [
        (f"{op.__name__}-{parameter.name}", op, index)
        for op in sorted(ops, key=str)
        for index, parameter in enumerate(op._schema.arguments)
        if kinds_of(op, parameter) and not any(word in parameter.name for word in CHOICES)
    ]


def results_of(op, values, device):
    """What the op gives, and then the gradients, which reach the bindings of the backward ops."""
    values = [v.clone().to(device) if torch.is_tensor(v) else v for v in values]
    values = [torch.device(device) if isinstance(v, torch.device) else v for v in values]
    leaves = [v for v in values[:1] if torch.is_tensor(v) and v.is_floating_point()]
    if leaves and not op._schema.is_mutable:
        leaves[0].requires_grad_()
    call = schema.by_position(op, op.overloadpacket if "other" in schema.names_of(op) else op)
    results = [x for x in tree_leaves(call(*values)) if torch.is_tensor(x)]
    if results and results[0].requires_grad:
        cotangent = torch.ones(results[0].shape, dtype=results[0].dtype).to(device)
        with contextlib.suppress(NotImplementedError):  # torch has no derivative
            results += torch.autograd.grad(results[0], leaves, cotangent)
    return results


def two_calls(op, index):
    """Two calls that the CPU takes, that differ in one number and give the same shapes."""
    values = CALLS.get(op) or call_of(op)
    for kind in kinds_of(op, op._schema.arguments[index]):
        for pair in VALUES[kind]:
            calls = [[*values[:index], number, *values[index + 1 :]] for number in pair]
            try:
                first, second = ([x.shape for x in results_of(op, call, "cpu")] for call in calls)
            except (RuntimeError, IndexError, ValueError):
                continue
            if first == second:
                return calls
    return None


def graphs_for(op, calls, device):
    hashes = set()
    for call in calls:
        torch_xla.manual_seed(0)  # or each draw would lengthen the graph of the seed
        results = results_of(op, call, device)
        hashes.add(torch_xla._XLAC._get_graph_hash([x.detach() for x in results if x.is_xla]))
    return len(hashes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_number_of_every_binding(device):
    varied = {name: (op, calls) for name, op, i in bound_numbers() if (calls := two_calls(op, i))}
    assert len(varied) > 100
    with torch_bridge.enabled():
        again = {name: case for name, case in varied.items() if graphs_for(*case, device) > 1}
    assert {name for name, case in again.items() if graphs_for(*case, device) == 1} == COMPILED_IN


@pytest.mark.parametrize(
    ("op", "index"), [(aten.addr.default, 3), (aten.addmv.default, 3), (aten.histc.default, 3)]
)
def test_a_number_that_often_changes(op, index, device, fixes):
    assert graphs_for(op, two_calls(op, index), device) == 1


@pytest.mark.parametrize("bounds", [(3, 2), (0, torch.inf), (torch.nan, 2)])
def test_bad_bounds_of_a_histogram_after_good_ones(bounds, device, fixes):
    ONES.to(device).histc(4, 2, 3)
    with pytest.raises(RuntimeError, match="min <= max"):
        ONES.to(device).histc(4, *bounds)


@pytest.mark.parametrize(
    ("mode", "rank", "options"),
    [
        ("nearest", 2, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("nearest-exact", 1, {}),
                ("linear", 1, {"align_corners": True}),
                ("bilinear", 2, {}),
                ("bilinear", 2, {"antialias": True}),
                ("trilinear", 3, {}),
                ("bicubic", 2, {}),
                ("bicubic", 2, {"antialias": True}),
            ]
        ),
    ],
)
def test_scales_that_give_one_size(mode, rank, options, device, fixes):
    def run(x, scale):
        result = F.interpolate(x.requires_grad_(), scale_factor=scale, mode=mode, **options)
        return result.detach(), *torch.autograd.grad(result, x, result.detach())

    x = torch.arange(11.0**rank).sin().view(1, 1, *[11] * rank)
    for scales in [(0.28, 1 / 3, 0.36), (1.1, 1.125, 1.18), (2.01, 2.08)]:
        hashes = set()
        for scale in scales:
            got = run(x.to(device), scale)
            hashes.add(torch_xla._XLAC._get_graph_hash(got))
            assert_same(got, run(x.clone(), scale))
        assert len(hashes) == 1
