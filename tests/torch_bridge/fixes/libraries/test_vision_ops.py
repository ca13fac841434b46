"""torchvision's ops on the device, beside its own kernels on the CPU."""

import math

import pytest
import torch
import torch_xla
from torch.utils._pytree import tree_leaves

import torch_bridge
from counters import count
from reference import assert_same, cotangent_for
from torch_bridge._runtime import xla

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]
NAN, INF = math.nan, math.inf


@pytest.fixture(scope="module")
def ops():
    return pytest.importorskip("torchvision").ops


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)


def with_edges(x, share=0.004):
    edges = torch.tensor([NAN, INF, -INF], dtype=x.dtype)[torch.randint(3, x.shape)]
    return edges.where(torch.rand(x.shape) < share, x)


def boxes_on(shape, scale=1.0, count=40):
    """Of all sizes, half of them on whole pixels, and then those at the edges."""
    images, _, height, width = shape
    extent = torch.tensor([width, height])
    starts = (torch.rand(count, 2) * 1.4 - 0.3) * extent
    corners = torch.cat([starts, starts + torch.rand(count, 2) ** 2 * 1.2 * extent], 1)
    corners[::2] = corners[::2].round()
    special = [
        [0, 0, width, height],
        [2, 2, 2, 2],
        [5, 6, 1, 2],
        [-30, -30, -20, -20],
        [-1.5, -1.5, -0.5, -0.5],
        [width - 0.5, height - 0.5, width + 0.5, height + 0.5],
        [-3 * width, -3 * height, 4 * width, 4 * height],
    ]
    corners = torch.cat([corners, torch.tensor(special)]) / scale
    return torch.cat([torch.randint(images, (len(corners), 1)), corners], 1)


def both_ways(fn, operands, device, spoil=lambda grad: grad):
    """The results, and the gradient of each operand that has one."""
    operands = [x.detach().to(device).requires_grad_() for x in operands]
    result, *others = tree_leaves(fn(*operands))
    with torch.random.fork_rng([]):
        cotangent = spoil(cotangent_for(result)).to(device)
    gradients = torch.autograd.grad(result, operands, cotangent, allow_unused=True)
    return [result.detach(), *others, *(x for x in gradients if x is not None)]


def on_device(fn, operands, device, **options):
    before = xla.fallback_count()
    results = both_ways(fn, operands, device, **options)
    torch_xla.sync()
    assert xla.fallback_count() == before
    return results


def check(fn, operands, device, **options):
    want = both_ways(fn, operands, "cpu", **options)
    assert_same(on_device(fn, operands, device, **options), want)


@pytest.mark.parametrize(
    ("shape", "bins", "scale", "ratio", "aligned", "dtype"),
    [
        ((2, 3, 9, 14), (7, 3), 1.0, -1, False, torch.float32),
        ((2, 1, 150, 140), (3, 7), 0.1, 0, True, torch.float64),
        ((2, 300, 17, 30), 2, 0.25, -1, True, torch.float32),
        ((3, 8, 9, 14), (2, 3), 0.5, 2, True, torch.float32),
        ((2, 9, 1, 5), 1, 1.0, 3, False, torch.float64),
        ((2, 2, 9, 14), (2, 3), 0.5, 2, True, torch.float32),
    ],
)
def test_roi_align(shape, bins, scale, ratio, aligned, dtype, ops, device):
    def pool(x, boxes):
        return ops.roi_align(x, boxes, bins, scale, ratio, aligned)

    x, boxes = torch.randn(shape, dtype=dtype), boxes_on(shape, scale).to(dtype)
    check(pool, [x, boxes], device)
    x = with_edges(x)
    x[0, 0, 0, 0] = INF
    check(pool, [x, boxes], device, spoil=with_edges)


@pytest.mark.parametrize("ratio", [-1, 3])
def test_samples_far_from_the_origin_are_placed_as_on_the_cpu(ratio, ops, device):
    """There the last digit of a place is 2e-4 of a pixel."""
    x = torch.randn(1, 8, 1, 4000)
    starts, zeros = torch.rand(200) * 13_000, torch.zeros(200)
    boxes = torch.stack([zeros, starts, zeros, starts + torch.rand(200) * 200, zeros + 3], 1)
    options = (1, 7), 0.3, ratio, True
    got = ops.roi_align(x.to(device), boxes.to(device), *options)
    assert_same(got, ops.roi_align(x, boxes, *options))


def test_every_whole_size_of_box(ops, device):
    """A quotient that is off in its last place would change the samples, or a bin's edge."""
    sizes, bins = torch.arange(1.0, 200), 7
    boxes = torch.stack([sizes * 0] * 3 + [sizes * 10, sizes * 0 + 10], 1)
    x = torch.arange(200.0).view(1, 1, 1, -1) / 16
    check(lambda x, b: ops.roi_align(x.sin(), b, (1, bins), 0.1, aligned=True), [x, boxes], device)
    check(lambda x, b: ops.roi_pool(x, b, (1, bins), 0.1), [x, boxes], device)


@pytest.mark.parametrize(
    ("shape", "bins", "scale", "dtype"),
    [
        ((2, 3, 9, 14), (7, 3), 0.5, torch.float32),
        ((2, 300, 17, 30), (2, 2), 0.3, torch.float32),
        ((2, 1, 150, 140), (3, 7), 1.0, torch.float64),
        ((2, 2, 60, 90), (7, 7), 0.3, torch.float16),
    ],
)
def test_roi_pool_with_ties(shape, bins, scale, dtype, ops, device):
    def pool(x, boxes):
        return torch.ops.torchvision.roi_pool(x, boxes, scale, *bins)

    x = with_edges(torch.randint(-9, 9, shape).to(dtype))
    x[0, 0], x[1, 0, :4] = -INF, NAN
    check(pool, [x, boxes_on(shape, scale).to(dtype)], device, spoil=with_edges)


def test_float16_is_rounded_once(ops, device):
    x, boxes = torch.randn(2, 2, 9, 14).half(), boxes_on((2, 2, 9, 14)).round().half()

    def pool(x, boxes):
        return ops.roi_align(x, boxes, 3)

    want = both_ways(pool, [x.float(), boxes.float()], "cpu")
    assert_same(on_device(pool, [x, boxes], device), [part.half() for part in want])


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_no_boxes_and_boxes_that_the_cpu_cannot_take(name, ops, device):
    def pool(x, boxes):
        return getattr(ops, name)(x, boxes, 2)

    x = torch.randn(2, 2, 4, 4)
    check(pool, [x, torch.zeros(0, 5)], device)
    boxes = [[2, 0, 0, 3, 3], [-1, 0, 0, 3, 3], [NAN, 0, 0, 3, 3], [0, NAN, 0, 3, 3]]
    boxes = torch.tensor([*boxes, [0, 0, 0, INF, 3], [0, -INF, 0, INF, 3]])
    assert not any(part.any() for part in on_device(pool, [x, boxes], device))


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_new_boxes_and_scales_compile_and_read_nothing(name, ops, device):
    x, seen = torch.randn(2, 2, 9, 14), []
    for scale in (0.5, 0.25, 0.3):
        operands, reads = [x, boxes_on(x.shape)], count("TransferFromDeviceTime")
        on_device(lambda x, b, s=scale: getattr(ops, name)(x, b, 2, s), operands, device)
        assert count("TransferFromDeviceTime") == reads
        seen.append(count("CompileTime"))
    assert len(set(seen)) == 1


def test_a_call_too_large_for_the_cpu_check(ops, device):
    x = torch.randn(1, 2, 200, 200)
    check(lambda x, b: ops.roi_pool(x, b, 2), [x, boxes_on(x.shape, count=2)], device)
    with pytest.raises(RuntimeError, match="offset output dims"):
        ops.deform_conv2d(*(t.to(device) for t in (x, x[..., 1:], torch.ones(1, 2, 1, 1))))


def deformable(batch, groups, offset_groups, dtype=torch.float32):
    """Operands for a kernel of 3 x 2. Some offsets are whole, and some lead out of the image."""
    offset = torch.randn(batch, offset_groups * 12, 3, 8, dtype=dtype) * 2
    offset = offset.round().where(torch.rand(offset.shape) < 0.5, offset)
    shapes = (batch, 6, 5, 6), (6, 6 // groups, 3, 2), (6,), (batch, offset_groups * 6, 3, 8)
    x, weight, bias, mask = (torch.randn(shape, dtype=dtype) / 2 for shape in shapes)
    return [x, offset, weight, bias, mask]


def convolving(ops):
    return lambda x, offset, weight, bias=None, mask=None: ops.deform_conv2d(
        x, offset, weight, bias, (2, 1), (1, 2), (1, 2), mask
    )


@pytest.mark.parametrize(
    ("batch", "groups", "offset_groups", "given", "dtype"),
    [
        (2, 1, 1, 3, torch.float32),
        (2, 2, 3, 5, torch.float32),
        (1, 6, 2, 5, torch.float64),
        (0, 1, 1, 5, torch.float32),
    ],
)
def test_deform_conv2d(batch, groups, offset_groups, given, dtype, ops, device):
    x, offset, *rest = deformable(batch, groups, offset_groups, dtype)[:given]
    check(convolving(ops), [x, offset, *rest], device)
    check(convolving(ops), [with_edges(x, 0.01), offset, *rest], device)
    check(convolving(ops), [x, offset, *rest], device, spoil=with_edges)
    check(convolving(ops), [x, offset.masked_fill(offset > 5, INF), *rest], device)


def test_geometries_that_give_one_shape(ops, device):
    operands = torch.randn(1, 1, 5, 5), torch.randn(1, 8, 4, 4), torch.randn(1, 1, 2, 2)
    for options in [(None, 1, 0, 1), (None, 1, 1, 3)]:
        check(lambda *tensors, o=options: ops.deform_conv2d(*tensors, *o), operands, device)


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "deform_conv2d"])
def test_bfloat16_features_under_autocast(name, ops, device):
    """The CPU casts for `roi_align`. For the others this is what CUDA's autocast does."""
    if name == "deform_conv2d":
        fn, (x, *rest) = convolving(ops), deformable(1, 2, 1)
    else:
        x, rest = torch.randn(2, 2, 9, 14), [boxes_on((2, 2, 9, 14))]

        def fn(x, boxes):
            return getattr(ops, name)(x, boxes, 2)

    x = x.bfloat16()
    want = both_ways(lambda x, *rest: fn(x.float(), *rest).bfloat16(), [x, *rest], "cpu")
    with torch_bridge.enabled(strict=name == "roi_align"):
        assert_same(on_device(torch.autocast("xla")(fn), [x, *rest], device), want)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(0, torch.float32), (1, torch.float32), (300, torch.float32), (50, torch.float64)],
)
def test_nms(size, dtype, ops, device):
    before, compiles = xla.fallback_count(), []
    # Whole corners give overlaps of exactly 0.3 and 0.5, and the first is not a float32.
    for threshold in (0.3, 0.5, 0.7, 0.0, 1.0, -1.0, NAN):
        corners = torch.randint(9, (size, 4)).to(dtype)
        corners[:, 2:] += corners[:, :2] - 1
        boxes = with_edges(corners * (0.1 if threshold > 0.5 else 1), 0.01)
        scores = with_edges(torch.randint(9, (size,)).to(dtype), 0.05)
        got = ops.nms(boxes.to(device), scores.to(device), threshold)
        assert got.is_xla
        assert_same(got, ops.nms(boxes, scores, threshold))
        compiles.append(count("CompileTime"))
    assert xla.fallback_count() == before
    assert len(set(compiles)) == 1


def test_nms_of_a_chain_in_which_each_box_meets_the_next(ops, device):
    boxes = torch.arange(300.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 1])
    kept = ops.nms(boxes.to(device), torch.zeros(300).to(device), 0.3)
    assert kept.tolist() == list(range(0, 300, 2))


def test_nms_of_narrow_floats(ops, device):
    boxes, scores = boxes_on((1, 1, 9, 9))[:, 1:], torch.randn(47).bfloat16()
    want, operands = ops.nms(boxes, scores.float(), 0.3), (boxes.to(device), scores.to(device), 0.3)
    assert_same(ops.nms(*operands), want)
    with torch_bridge.enabled(strict=True):
        assert_same(torch.autocast("xla")(ops.nms)(*operands), want)
        with pytest.raises(RuntimeError, match="same type"):
            ops.nms(*operands)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ops, x: ops.nms(x[0, 0], x[0, 0, 0, :3], 0.5),
        lambda ops, x: ops.nms(x[0, 0].long(), x[0, 0, 0].long(), 0.5),
        lambda ops, x: ops.roi_align(x[0], [x[0, 0]], 2),
        lambda ops, x: ops.roi_align(x, [x[0, 0]], -1),
        lambda ops, x: ops.roi_pool(x.long(), [x[0, 0].long()], 2),
        lambda ops, x: ops.deform_conv2d(x, x, x[..., :1, :1], mask=x),
    ],
)
def test_a_mistake_raises_as_on_the_cpu(mistake, ops, device):
    x = torch.zeros(1, 2, 4, 4)
    with pytest.raises((RuntimeError, IndexError)) as on_cpu:
        mistake(ops, x)
    with pytest.raises(on_cpu.type) as raised:
        mistake(ops, x.to(device))
    assert str(raised.value) == str(on_cpu.value)


def test_under_torch_compile(ops, device):
    """With this setting `nms` is in the graph, where a result that was read would be a constant."""

    def program(x, boxes, scores):
        return ops.roi_align(x, [boxes], 2), ops.nms(boxes * 2, scores, 0.0)

    compiled, x = torch.compile(program, backend="openxla"), torch.randn(1, 2, 9, 9)
    boxes = torch.tensor([[0.0, 0, 3, 3], [1, 1, 4, 4], [6, 6, 8, 8]])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for scores in torch.eye(3)[:2]:
            got = compiled(*(operand.to(device) for operand in (x, boxes, scores)))
            assert_same(got, program(x, boxes, scores))
