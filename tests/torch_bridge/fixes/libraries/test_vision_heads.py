"""The heads of Mask R-CNN on given boxes."""

import copy

import pytest
import torch
import torch_xla
from torch import nn

import torch_bridge
from counters import count
from reference import assert_same
from torch_bridge._runtime import xla

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fixes")]
SIDE, CHANNELS, CLASSES = 64, 8, 3
LEVELS = {"0": 2, "1": 4, "2": 8}
SHAPES = [(SIDE, SIDE)] * 2


@pytest.fixture(scope="module")
def vision():
    return pytest.importorskip("torchvision")


def pooler(vision, size=2):
    return vision.ops.MultiScaleRoIAlign([*LEVELS], size, 2, canonical_scale=16, canonical_level=2)


def heads_of(vision):
    detection = vision.models.detection
    return detection.roi_heads.RoIHeads(
        pooler(vision),
        detection.faster_rcnn.TwoMLPHead(CHANNELS * 4, 8),
        detection.faster_rcnn.FastRCNNPredictor(8, CLASSES),
        *(0.5, 0.5, 512, 0.25, None, 0.05, 0.5, 100),
        pooler(vision, 3),
        nn.Conv2d(CHANNELS, 4, 3, padding=1),
        detection.mask_rcnn.MaskRCNNPredictor(4, 4, CLASSES),
    )


def batch(seed, device="cpu"):
    """Features, then for each image its proposals and targets. The first two proposals hit."""
    source = torch.Generator().manual_seed(seed)

    def rand(*shape):
        return torch.rand(shape, generator=source)

    def boxes(count):
        starts = rand(count, 2) * 24
        return torch.cat([starts, starts + 4 + rand(count, 1) * 30 + rand(count, 2) * 4], 1)

    features = {k: rand(2, CHANNELS, SIDE // n, SIDE // n).to(device) for k, n in LEVELS.items()}
    proposals, targets = [], []
    for others in (9, 6):
        truth = boxes(2)
        proposals.append(torch.cat([truth + rand(2, 4) / 4, boxes(others)]).to(device))
        labels, masks = (rand(2) * 2).long() + 1, (rand(2, SIDE, SIDE) > 0.5).byte()
        target = {"boxes": truth, "labels": labels, "masks": masks}
        targets.append({name: value.to(device) for name, value in target.items()})
    return {k: x.requires_grad_() for k, x in features.items()}, proposals, targets


def losses_on_given_boxes(vision, heads, features, proposals, targets):
    """What `RoIHeads.forward` does once it has chosen the boxes for each head."""
    functions = vision.models.detection.roi_heads
    truths, classes, masks = ([t[name] for t in targets] for name in ("boxes", "labels", "masks"))
    matches, labels = heads.assign_targets_to_proposals(proposals, truths, classes)
    wanted = heads.box_coder.encode([t[m] for t, m in zip(truths, matches, strict=True)], proposals)
    predicted = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, SHAPES)))
    hits, their_matches = [p[:2] for p in proposals], [m[:2] for m in matches]
    logits = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(features, hits, SHAPES)))
    return (
        *functions.fastrcnn_loss(*predicted, labels, wanted),
        functions.maskrcnn_loss(logits, hits, masks, classes, their_matches),
    )


def train(vision, heads, seed, device):
    optimizer, (features, *boxes) = torch.optim.SGD(heads.parameters(), 0.1), batch(seed, device)
    losses = losses_on_given_boxes(vision, heads, features, *boxes)
    sum(losses).backward()
    optimizer.step()
    optimizer.zero_grad()
    return losses, [x.grad for x in features.values()], list(heads.parameters())


def test_a_training_step_is_one_graph_for_any_boxes(vision, device):
    torch.manual_seed(0)
    on_cpu = heads_of(vision)
    heads, compiles = copy.deepcopy(on_cpu).to(device), []
    for seed in range(3):
        before = xla.fallback_counts(), count("ExecuteTime")
        got = train(vision, heads, seed, device)
        torch_xla.sync()
        assert (xla.fallback_counts(), count("ExecuteTime") - 1) == before
        compiles.append(count("CompileTime"))
        assert_same(got, train(vision, on_cpu, seed, "cpu"))
    assert compiles[1] == compiles[2]


def test_the_background_reaches_no_loss_or_gradient(vision, device):
    def run(device):
        regression = torch.arange(24.0).view(3, 8).sin()
        regression[0], wanted = torch.nan, torch.tensor([[torch.inf], [0.1], [-torch.inf]])
        operands = [x.to(device).requires_grad_() for x in (torch.eye(3, 2), regression)]
        labels, wanted = torch.tensor([0, 1, -100]).to(device), wanted.repeat(1, 4).to(device)
        losses = vision.models.detection.roi_heads.fastrcnn_loss(*operands, [labels], [wanted])
        return losses, torch.autograd.grad(sum(losses), operands)

    assert_same(run(device), run("cpu"))


@pytest.mark.parametrize("skip", [None, "roi_align"])
def test_levels_with_no_box_and_an_image_with_none(skip, vision, device):
    def run(device):
        features, *_ = batch(0, device)
        boxes = torch.tensor([[1.0, 1, 5, 6], [3, 3, 3, 3], [9, 2, 4, 8]]).to(device)
        pooled = pooler(vision)(features, [boxes[:0], boxes], SHAPES)
        return pooled, torch.autograd.grad(pooled.square().sum(), [*features.values()])

    with torch_bridge.enabled(skip=skip):
        assert_same(run(device), run("cpu"))


def test_masks_are_pasted_with_no_read_back(vision, device):
    transform = vision.models.detection.transform.GeneralizedRCNNTransform(9, 9, [0], [1]).eval()
    boxes = [[0.0, 0, 30, 20], [4.2, 3.7, 9.9, 18.1], [5, 5, 5, 5], [28, 1, 30, 2.5], [2, 2, 7, 7]]

    def run(device):
        masks = torch.arange(180.0).view(5, 1, 6, 6).sin().to(device).requires_grad_()
        found = {"boxes": torch.tensor(boxes).to(device), "masks": masks}
        pasted = transform.postprocess([found], [(20, 30)], [(20, 30)])[0]["masks"]
        return pasted, torch.autograd.grad(pasted.square().sum(), masks)

    executed, got = count("ExecuteTime"), run(device)
    assert count("ExecuteTime") == executed
    assert_same(got, run("cpu"))


def test_torchscript_and_torch_compile_take_the_heads(vision):
    heads = heads_of(vision).eval()
    features, proposals, _ = batch(0)
    want = heads(features, proposals, SHAPES)
    assert_same(torch.jit.script(heads)(features, proposals, SHAPES), want)
    paste = vision.models.detection.transform.paste_masks_in_image
    found = want[0][0]["masks"], want[0][0]["boxes"], SHAPES[0]
    assert_same(torch.jit.script(paste)(*found), paste(*found))
    pool = torch.compile(heads.box_roi_pool, backend="eager")
    assert_same(pool(features, proposals, SHAPES), heads.box_roi_pool(features, proposals, SHAPES))
