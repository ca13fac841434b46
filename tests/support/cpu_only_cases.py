"""CPU-only programs that reach what the fixes patch. Each takes a model from `MODELS`."""

import abc
import copy
import io
import pickle
import pkgutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import torch_xla
from torch import nn, optim

CASES = {}
# Functions of torch_xla that act on the device whatever they are given.
NEED_A_DEVICE = {
    "torch_xla._XLAC._get_base_seed_as_tensor",
    "torch_xla._dynamo.dynamo_bridge.UnsupportedNodesCollector.run_node",
    "torch_xla._dynamo.dynamo_bridge.extract_compiled_graph_helper",
    "torch_xla._XLAC._xla_get_rng_seed",
    "torch_xla._XLAC._xla_set_rng_seed",
    "torch_xla._XLAC._xla_step_marker",
    "torch_xla._XLAC._xla_sync_live_tensors",
    "torch_xla._XLAC._get_graph_hash",
    "torch_xla._XLAC._xla_warm_up_cache",
    "torch_xla._XLAC._get_local_shards",
    "torch_xla._XLAC._get_local_shard_replica_and_indices",
    "torch_xla._dynamo.dynamo_bridge.extract_graph_helper",
    "torch_xla.experimental.fori_loop._xla_while_loop_wrapper",
    "torch_xla.stablehlo._exported_program_to_stablehlo_bundle",
}


def covers(*names):
    """Each name is a patch's target, or that of a fix with state of its own."""

    def record(case):
        CASES[case] = names
        return case

    return record


class Tagged(torch.Tensor):
    pass


class OwnMoves(nn.Sequential):
    def _apply(self, fn):
        return super()._apply(fn=fn, recurse=True)


def plain(kind=nn.Sequential):
    return kind(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))


def subclassed():
    net = plain(OwnMoves)
    net[0].weight = nn.Parameter(net[0].weight.detach().as_subclass(Tagged))
    return net


def sharing_memory():
    net = plain()
    net[2].weight = net[0].weight
    net[0].bias.data = net[0].weight.data[0]
    return net


MODELS = [plain, subclassed, sharing_memory, lambda: torch.jit.script(plain())]


def batch():
    return torch.randn(3, 4)


def with_gradients(net):
    net(batch()).square().sum().backward()
    return list(net.parameters())


@covers("torch.nn.Module._apply")
def conversions(net):
    before = with_gradients(net)
    after = list(net.double().to("cpu").float().share_memory().parameters())
    return [old is new for old, new in zip(before, after, strict=True)], net.state_dict()


@covers(
    "torch.nn.utils.clip_grad_norm_",
    "torch.nn.utils.clip_grad_value_",
    "torch.nn.utils.clip_grad._device_has_foreach_support",
)
def clipping(net):
    weights = with_gradients(net)
    norm = nn.utils.clip_grad_norm_(parameters=iter(weights), max_norm=0.5)
    nn.utils.clip_grad_value_(weights, 0.01, foreach=True)
    return norm, [weight.grad for weight in weights]


@covers("torch.random._seed_custom_device", "torch.random.fork_rng", "manual_seed")
def seeds(net):
    @torch.random.fork_rng(devices=[])
    def forked():
        torch.manual_seed(-3)
        return net(batch())

    with torch.random.fork_rng(enabled=False):
        return forked(), forked(), batch()


@covers("torch.inference_mode.__enter__", "torch.inference_mode.__exit__", "inference_mode")
def inference(net):
    weight = next(net.parameters())
    with torch.inference_mode():
        results = [net.eval()(batch()), weight.t(), batch().as_subclass(Tagged)]
        with torch.inference_mode(False):
            results.append(weight[0] * 2)
    return [(x.is_inference(), x.requires_grad, x) for x in results]


@covers("torch.utils.checkpoint._infer_device_type", "checkpoint")
def checkpointing(net):
    x = batch().requires_grad_()
    for reentrant in (False, True):
        y = torch.utils.checkpoint.checkpoint(
            lambda x: F.dropout(net(x)), x, use_reentrant=reentrant
        )
        y.square().sum().backward()
    return x.grad


@covers(
    "torch._register_device_module", "torch.autograd.graph.save_on_cpu.__init__", "device_module"
)
def device_modules(net):
    with pytest.raises(RuntimeError, match="already"):
        torch._register_device_module("cpu", module=None)
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="xla"):
        return [weight.grad for weight in with_gradients(net)], torch.get_device_module("cpu")


@covers("torch.utils.checkpoint.set_device_states", "torch.random.fork_rng", "device_states")
def replayed_draws(net):
    devices, states = torch.utils.checkpoint.get_device_states(batch())
    with torch.random.fork_rng(devices):
        torch.utils.checkpoint.set_device_states(devices, states)
        return net(batch()), devices


@covers("generator")
def generators(_net):
    class Own(torch.Generator, abc.ABC):
        pass

    source, file = torch.Generator(device="cpu").manual_seed(1), io.BytesIO()
    torch.save(source, file)
    with torch.serialization.safe_globals([torch.Generator]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    twins = [loaded, copy.deepcopy(source), Own().manual_seed(1)]
    return (
        [torch.rand(2, generator=twin) for twin in twins],
        [(isinstance(twin, torch.Generator), isinstance(twin, Own)) for twin in twins],
        type(source) in {torch.Generator},
        pickle.loads(pickle.dumps(torch.Generator)) is torch.Generator,
        repr(torch.Generator),
        # Later protocols begin with a length, which counts the digits of a storage's address.
        pickle.dumps(source, protocol=3).partition(b"device")[0],
    )


@covers("torch.jit.annotations.try_ann_to_type", "torch.jit._builtins._find_builtin")
def scripting(_net):
    def draw(x: torch.Tensor, source: torch.Generator):
        fresh = torch.Generator()
        fresh.manual_seed(2)
        return F.relu(x) + torch.rand(4, generator=fresh) + torch.rand(4, generator=source)

    return torch.jit.script(draw)(batch(), torch.Generator().manual_seed(1))


@covers(
    "torch.optim.Optimizer.load_state_dict",
    "torch.optim.adagrad._fused_adagrad",
    "torch.optim.adam._fused_adam",
    "torch.optim.optimizer._get_fused_kernels_supported_devices",
)
def optimizers(net):
    for kind, fused in [(optim.AdamW, None), (optim.Adam, True), (optim.Adagrad, True)]:
        optimizer = kind(with_gradients(net), lr=0.1, fused=fused)
        optimizer.step()
        optimizer.load_state_dict(state_dict=optimizer.state_dict())
        optimizer.step()
    return net.state_dict()


@covers(
    "torch.nested._internal.ops.jagged_torch_function", "torch.nested._internal.ops.lookup_jagged"
)
def jagged(net):
    rows = torch.nested.nested_tensor_from_jagged(net(batch()), torch.tensor([0, 1, 3]))
    return (rows * 2).softmax(-1).values(), rows.sum(1)


@covers("torch_xla.experimental.gru.GRU.forward")
def recurrent(net):
    """torch_xla's GRU computes nothing on the CPU, but it checks its arguments there."""
    with pytest.raises(ValueError, match="2D or 3D") as refusal:
        nn.GRU(4, 2)(input=net(batch())[0])
    return str(refusal.value)


@covers("torch._functorch._aot_autograd.runtime_wrappers.compute_overlapping_inputs")
def compiled_writes_to_views(_net):
    def write(first, second):
        return first.add_(1) * second

    x = batch()
    torch.compiler.reset()
    return torch.compile(write, backend="aot_eager")(x[:2], x[1:]), x


@covers("torch_xla._XLAC._xla_get_cpu_tensors", "torch_xla._XLAC._xla_sync_multi")
def fetching(net):
    tensors = [net(batch()), batch().to(torch.complex128)]
    torch_xla._XLAC._xla_sync_multi(tensors, devices=[], wait=True)
    return torch_xla._XLAC._xla_get_cpu_tensors(tensors)


@covers("torch_xla._XLAC._set_use_eager_mode", "graph_identity", "matmul_precision")
def eager_mode(net):
    with torch_xla.experimental.eager_mode_context(True):
        return net(batch())


@covers("value_checks")
def bad_indices_are_refused(net):
    with pytest.raises(IndexError) as refusal:
        net(batch())[torch.tensor([3])]
    return str(refusal.value)


@covers("torch_xla._XLAC._xla_mark_dynamic", "dynamic_shapes")
def marking_is_refused(_net):
    with pytest.raises(RuntimeError) as refusal:
        torch_xla._XLAC._xla_mark_dynamic(batch(), 0)
    return str(refusal.value).partition("\n")[0]


@covers("torch_xla._internal.pjrt._SpawnFn.__init__")
def replica_task(net):
    seen, task = [], pkgutil.resolve_name("torch_xla._internal.pjrt._SpawnFn")
    task(lambda _index, x, scale: seen.append(net(x) * scale), batch(), scale=2)()
    return seen


@covers("without_sync", "changing_index")
def long_loop(net):
    optimizer, rows = optim.SGD(with_gradients(net), lr=0.01), batch()
    for index in range(40):
        optimizer.step()
        rows[index % 3] += rows[:, index % 4].sum().item() / 8
    return net.state_dict(), rows


@covers("donation")
def writes_through_aliases(net):
    saved = net.state_dict()
    for weight in net.parameters():
        weight.data.mul_(2)
    return [x.view(-1) for x in saved.values()]


LOOPS = ["Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD"]


@covers(
    *(
        f"torch.optim.{name}._{kind}_tensor_{name}"
        for name in map(str.lower, LOOPS)
        for kind in ("single", "multi")
    )
)
def optimizer_loops(net):
    parameters = with_gradients(net)
    for name in LOOPS:
        for foreach in (False, True):
            getattr(optim, name)(parameters, lr=0.1, foreach=foreach).step()
    return net.state_dict()


@covers(
    "step_under_compile",
    "torch.autograd._make_grads",
    "torch.amp.GradScaler.scale",
    "torch.amp.GradScaler.step",
    "torch.amp.GradScaler.update",
    "torch.amp.GradScaler.unscale_",
    "torch.amp.GradScaler._unscale_grads_",
    "torch.amp.GradScaler._check_inf_per_device",
)
def scaled_step(net):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    scaler.scale(net(batch()).square().sum()).backward()
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, fused=fused) for fused in (False, True)]
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale(), net.state_dict()


@covers("torch._TorchCompileInductorWrapper.__call__")
def default_backend(_net):
    """Inductor itself is left out, since it needs a C++ compiler."""
    torch.compiler.reset()
    with mock.patch("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph):
        return torch.compile(lambda x: x.sin() + 1)(batch())


@covers(
    "torch.library.Library.impl",
    "torch._ops._get_packet",
    "torch._C._dispatch_has_kernel_for_dispatch_key",
    "torch._higher_order_ops.auto_functionalize.do_auto_functionalize_v2",
    "custom_op",
)
def custom_ops(_net):
    @torch.library.custom_op("cpu_only::halve_", mutates_args=["x"])
    def halve_(x: torch.Tensor) -> None:
        x[1:].mul_(0.5)

    halve_(x := batch())
    torch.compiler.reset()
    torch.compile(lambda x: halve_(x[1]), backend="aot_eager", fullgraph=True)(x)
    return x


@covers("contiguous", "as_strided")
def layouts(net):
    view = net(batch()).t()
    return (
        view.is_contiguous(),
        view.contiguous().stride(),
        view[1].storage_offset(),
        view.reshape(-1),
    )


@covers("torch.autograd._engine_run_backward")
def summed_gradients(net):
    sum(weight.sum() for weight in net.parameters()).backward()
    return [(weight.grad, weight.grad.stride()) for weight in net.parameters()]


@covers("shallow_copy", "sparse_refusal")
def shallow_copies(net):
    tensors = [*net.parameters(), *net.buffers(), batch().as_subclass(Tagged), batch().to_sparse()]
    copies = [copy.copy(x) for x in tensors]
    copies[0].detach().zero_()
    return tensors[0], [(x.requires_grad, x.to_dense()) for x in copies]


@covers("torch._dynamo.variables.builder.VariableBuilder.__call__")
def compiled_subclass(_net):
    torch.compiler.reset()
    compact = torch.compile(lambda x: x.contiguous() + 1, backend="eager", fullgraph=True)
    return compact(batch().t().as_subclass(Tagged))


@covers("torch._subclasses.fake_tensor.run_fallback_kernel")
def draw_without_data(_net):
    with torch._subclasses.FakeTensorMode():
        return torch._standard_gamma(torch.ones(2, 3)).shape


@covers("data_ptr")
def addresses(net):
    weight = next(net.parameters())
    return (
        weight[1].data_ptr() - weight.untyped_storage().data_ptr(),
        weight.data_ptr() == weight.detach().numpy().ctypes.data,
    )


@covers("set_data", "type_name")
def retyping(net):
    weight = next(net.parameters())
    weight.data = weight.data.type("torch.DoubleTensor")
    with pytest.raises(RuntimeError) as refusal:
        weight.data = weight.data.to("meta")
    return weight.type(), weight.type(dtype=torch.half), str(refusal.value)


@covers(
    "torch.serialization._save",
    "torch.serialization._legacy_save",
    "torch.serialization._load",
    "torch.serialization._legacy_load",
    "torch.serialization.default_restore_location",
    "torch.Tensor._reduce_ex_internal",
    "torch._utils._restore_device_fake_mode",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "save_and_load",
)
def files(net):
    results = [
        torch._utils._rebuild_device_tensor_from_cpu_tensor(batch(), torch.half, "cpu", True)
    ]
    for is_zip in (True, False):
        file = io.BytesIO()
        torch.save(net.state_dict(), file, _use_new_zipfile_serialization=is_zip)
        for place in (None, "cpu", lambda storage, _: storage):
            results.append(torch.load(io.BytesIO(file.getvalue()), place, weights_only=False))
    return results
