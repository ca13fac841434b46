"""Programs on diffusers, torchvision, torchaudio, torchmetrics, timm and torch_geometric."""

import tempfile

import diffusers
import timm.optim
import timm.utils
import torch
import torch.nn.functional as F
import torch_geometric as geometric
import torchaudio
import torchmetrics
from torch import nn
from torchvision import ops
from torchvision.models import detection

from ._pieces import built, integers, noise, seeded, sync, synced, trained


def diffusers_unet2d_step(device):
    def make():
        return diffusers.UNet2DModel(
            sample_size=8,
            block_out_channels=(8, 8),
            layers_per_block=1,
            norm_num_groups=2,
            attention_head_dim=4,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )

    model, times = built(make, device), torch.tensor([3, 700]).to(device)
    images, added = (noise(device, 2, 3, 8, 8, seed=seed) for seed in range(2))
    noisy = diffusers.DDPMScheduler().add_noise(images, added, times)
    return trained(device, model, F.mse_loss(model(noisy, times).sample, added))


def diffusers_save_and_load(device):
    sizes = {"block_out_channels": (4,), "norm_num_groups": 2, "sample_size": 8}
    model = built(lambda: diffusers.AutoencoderKL(**sizes), device)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder).decoder.conv_in.weight.clone()


def _sampled(device, schedule, **options):
    network = built(lambda: nn.Conv2d(3, 3, 1), device)
    schedule.set_timesteps(5, device=device)
    x = noise(device, 1, 3, 4, 4) * schedule.init_noise_sigma
    with torch.no_grad():
        for time in schedule.timesteps:
            guess = network(schedule.scale_model_input(x, time)).tanh() + time / 1000
            x = schedule.step(guess, time, x, **options).prev_sample
            sync(device)
    largest = x.cpu().abs().max()
    return x.cpu() / largest, largest.log()


def diffusers_sample_ddpm(device):
    return _sampled(device, diffusers.DDPMScheduler(), generator=seeded())


def diffusers_sample_multistep(device):
    return _sampled(device, diffusers.DPMSolverMultistepScheduler())


def _boxes(device, count, seed=0):
    corners, sizes = (torch.rand(count, 4, generator=seeded(seed)) * 8).chunk(2, dim=1)
    return torch.cat([corners, corners + sizes + 1], dim=1).to(device)


def vision_nms(device):
    boxes, scores, kinds = _boxes(device, 12), noise(device, 12), integers(device, 2, 12)
    return ops.nms(boxes, scores, 0.3), ops.batched_nms(boxes, scores, kinds, 0.3)


def vision_nms_under_autocast(device):
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        return ops.nms(_boxes(device, 6), noise(device, 6).bfloat16(), 0.3)


def vision_roi_align(device):
    x = noise(device, 2, 4, 8, 8).requires_grad_()
    pooled = ops.roi_align(x, [_boxes(device, 2), _boxes(device, 1, seed=1)], 2, 0.5)
    pooled.square().sum().backward()
    return synced(device, pooled, x.grad)


def vision_roi_align_under_autocast(device):
    x, boxes = noise(device, 1, 2, 8, 8).bfloat16(), _boxes(device, 3)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        return ops.roi_align(x, [boxes], 2)


def vision_deform_conv(device):
    x = noise(device, 1, 2, 5, 5).requires_grad_()
    offset = noise(device, 1, 18, 3, 3).requires_grad_()
    layer = built(lambda: ops.DeformConv2d(2, 2, 3), device)
    result = layer(x, offset, noise(device, 1, 9, 3, 3).sigmoid())
    result.square().sum().backward()
    return synced(device, result, x.grad, offset.grad, layer.weight.grad)


def _mask_rcnn():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())
    backbone.out_channels = 4
    return detection.MaskRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((8, 16),), ((1.0,),)),
        rpn_post_nms_top_n_train=4,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
        mask_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 2),
        mask_head=nn.Conv2d(4, 4, 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(4, 4, 3),
    )


def vision_mask_rcnn_train(device):
    model, image = built(_mask_rcnn, device), noise(device, 3, 40, 36).sigmoid()
    target = {
        "boxes": torch.tensor([[2.0, 3, 20, 22], [15, 12, 30, 33]]).to(device),
        "labels": torch.tensor([1, 2]).to(device),
        "masks": integers(device, 2, 2, 40, 36, dtype=torch.uint8),
    }
    return trained(device, model, sum(model([image], [target]).values()))


def _heard(device, transform, samples):
    """The result and the wave's gradient, each scaled down to at most 1."""
    wave = (noise(device, 2, samples) / 4).requires_grad_()
    result = transform(wave)
    result.abs().sum().backward()
    found = [x.cpu() for x in synced(device, result, wave.grad)]
    return [x / x.abs().max().clamp(min=1) for x in found]


def audio_biquad(device):
    def low_pass(wave):
        return torchaudio.functional.lowpass_biquad(wave[:, :32], 8000, 1000)

    return _heard(device, low_pass, samples=256)


def audio_mfcc(device):
    transform = torchaudio.transforms.MFCC(8000, 4, melkwargs={"n_fft": 64, "n_mels": 8})
    return _heard(device, transform.to(device), samples=128)


def audio_time_stretch(device):
    kinds = torchaudio.transforms
    stretch = kinds.TimeStretch(n_freq=17, fixed_rate=1.3)
    steps = nn.Sequential(kinds.Spectrogram(32, power=None), stretch, kinds.InverseSpectrogram(32))
    return _heard(device, steps.to(device), samples=128)


def _measured(device, metric, batch):
    """`batch` gives the metric's arguments for a seed."""
    metric = metric.to(device)
    for step in range(3):
        metric(*batch(step))
        sync(device)
    return metric.compute()


def metrics_image(device):
    kinds = torchmetrics.image
    metrics = [kinds.StructuralSimilarityIndexMeasure(), kinds.PeakSignalNoiseRatio(1.0)]

    def batch(seed):
        return [noise(device, 1, 2, 16, 16, seed=seed + shift).sigmoid() for shift in (0, 9)]

    return _measured(device, torchmetrics.MetricCollection(metrics), batch)


def metrics_classification(device):
    kinds = torchmetrics.classification
    metrics = [
        kinds.MulticlassAccuracy(3, top_k=2),
        kinds.MulticlassAUROC(3, thresholds=5),
        kinds.MulticlassConfusionMatrix(3),
        kinds.MulticlassF1Score(3),
    ]

    def batch(seed):
        return noise(device, 8, 3, seed=seed), integers(device, 3, 8, seed=seed)

    return _measured(device, torchmetrics.MetricCollection(metrics), batch)


def metrics_regression(device):
    metrics = torchmetrics.MetricCollection(torchmetrics.PearsonCorrCoef(), torchmetrics.R2Score())
    return _measured(device, metrics, lambda seed: noise(device, 2, 8, seed=seed))


def _classified(device, name, side, **sizes):
    model = built(lambda: timm.create_model(name, num_classes=3, **sizes), device)
    logits = model(noise(device, 2, 3, side, side))
    return trained(device, model, F.cross_entropy(logits, integers(device, 3, 2)))


def timm_vit_at_another_size(device):
    sizes = {"img_size": 32, "dynamic_img_size": True, "depth": 1, "embed_dim": 12}
    return _classified(device, "vit_tiny_patch16_224", 48, **sizes)


def timm_convnext_step(device):
    return _classified(device, "convnextv2_atto", 32, depths=(1, 1, 1, 1), dims=(4, 4, 4, 4))


def timm_lamb_and_average(device):
    model = built(lambda: nn.Linear(4, 3), device)
    optimizer = timm.optim.create_optimizer_v2(model, "lamb", lr=0.01, weight_decay=0.1)
    average = timm.utils.ModelEmaV3(model, decay=0.5)
    for step in range(3):
        model(noise(device, 4, 4, seed=step)).sin().mean().backward()
        timm.utils.dispatch_clip_grad(model.parameters(), 0.1, mode="agc")
        optimizer.step()
        optimizer.zero_grad()
        average.update(model)
        sync(device)
    return *model.parameters(), *average.module.parameters()


def _convolved(device, make, edges):
    layer = built(make, device)
    return trained(device, layer, layer(noise(device, 6, 4), edges.to(device)).sin().mean())


def geometric_gcn_step(device):
    return _convolved(device, lambda: geometric.nn.GCNConv(4, 3), integers("cpu", 6, 2, 10))


def geometric_gat_on_edge_index(device):
    edges = geometric.EdgeIndex(integers("cpu", 6, 2, 10), sparse_size=(6, 6))
    return _convolved(device, lambda: geometric.nn.GATv2Conv(4, 3, heads=2), edges)


def geometric_batch_of_graphs(device):
    graphs = [
        geometric.data.Data(noise("cpu", size, 4, seed=size), integers("cpu", size, 2, 6))
        for size in (3, 5)
    ]
    batch = geometric.data.Batch.from_data_list(graphs).to(device)
    layer = built(lambda: geometric.nn.SAGEConv(4, 3, aggr="max"), device)
    pooled = geometric.nn.global_mean_pool(layer(batch.x, batch.edge_index), batch.batch)
    return trained(device, layer, pooled.sin().sum())
