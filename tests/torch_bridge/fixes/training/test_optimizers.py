"""Fused optimizers and gradient clipping, against the CPU's."""

import copy
import math

import pytest
import torch
import torch_xla
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.testing import assert_close
from torch_xla.debug import metrics

import torch_bridge
from counters import count, ops_run_on_host
from torch_bridge._runtime import xla

SHAPES = [(3, 2), (), (5,), (3, 2)]
CASES = [
    (AdamW, {}, torch.float32),
    (AdamW, {"amsgrad": True, "betas": (0.0, 0.5), "weight_decay": 0.3}, torch.float64),
    (AdamW, {"weight_decay": 0.3}, torch.bfloat16),
    (Adam, {"maximize": True, "weight_decay": 0.3, "amsgrad": True}, torch.float32),
    (Adam, {}, torch.float16),
    (SGD, {"weight_decay": 0.3}, torch.float32),
    (SGD, {"momentum": 0.9, "dampening": 0.2, "maximize": True}, torch.float32),
    (SGD, {"momentum": 0.9, "nesterov": True}, torch.float64),
    (Adagrad, {"lr_decay": 0.1, "weight_decay": 0.3, "maximize": True}, torch.float32),
]


@pytest.fixture(scope="module", autouse=True)
def _fixes():
    with torch_bridge.enabled():
        yield


def samples(seed, place, dtype=torch.float32):
    source = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=source).to(dtype).to(place) for shape in SHAPES]


def parameters(place, dtype=torch.float32):
    return [tensor.requires_grad_() for tensor in samples(0, place, dtype)]


def give_gradients(params, seed):
    for param, grad in zip(params, samples(seed, params[0].device, params[0].dtype), strict=True):
        param.grad = grad


def step(optimizer, params, seed):
    give_gradients(params, seed)
    optimizer.step()
    torch_xla.sync()


def outcome(optimizer, params):
    return params, [param.grad for param in params], optimizer.state_dict()["state"]


@pytest.mark.parametrize(("kind", "options", "dtype"), CASES)
def test_fused_steps(kind, options, dtype, device):
    metrics.clear_all()
    results = []
    for place in (device, "cpu"):
        params = parameters(place, dtype)
        optimizer = kind(params, lr=0.1, fused=True, **options)
        for seed in (1, 2, 3):
            step(optimizer, params, seed)
        results.append(outcome(optimizer, params))
    assert ops_run_on_host() == []
    assert_close(*results, check_device=False)


def tied_by_data(params):
    params[3].data = params[0].data
    return params


SHARING = {
    "listed twice": lambda params: [*params, params[0]],
    "tied by data": tied_by_data,
    "detached": lambda params: [*params, params[0].detach().requires_grad_()],
    "overlapping": lambda params: [
        params[2].detach()[part].requires_grad_() for part in (slice(3), slice(2, 5))
    ],
}


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(AdamW, {}), (AdamW, {"fused": True}), (SGD, {"fused": True}), (Adagrad, {"fused": True})],
)
def test_parameters_that_share_memory(kind, options, share, device):
    results = []
    for place in (device, "cpu"):
        params = share(parameters(place))
        optimizer = kind(params, lr=0.1, weight_decay=0.3, **options)
        for seed in (1.0, -2.0):
            for index, param in enumerate(params):
                param.grad = torch.full(param.shape, seed + index).to(place)
            optimizer.step()
            torch_xla.sync()
        results.append(outcome(optimizer, params))
    assert_close(*results, check_device=False)


def test_gradients_in_one_buffer_still_take_one_node(device):
    params = parameters(device)[::3]
    for param, grad in zip(params, torch.ones(2, 3, 2).to(device), strict=True):
        param.grad = grad
    AdamW(params).step()
    assert xla.graph_text(params).count("fused_adam") == 1


def optim_db_cases():
    """torch's own settings for each optimizer that has a fix, plain and fused."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_optimizers import optim_db
    for info in (info for info in optim_db if "fused" in info.supported_impls):
        for case in info.optim_inputs_func(device="cpu", dtype=torch.float32):
            for fused in (True, False) if issubclass(info.optim_cls, Adam) else (True,):
                yield info.optim_cls, {**case.kwargs, "fused": fused}


@pytest.mark.slow
def test_the_settings_in_optim_db(device):
    cases = list(optim_db_cases())
    assert {kind for kind, _ in cases} == {Adam, AdamW, SGD, Adagrad}
    for kind, options in cases:
        results = []
        for place in (device, "cpu"):
            params = parameters(place)
            optimizer = kind(params, **copy.deepcopy(options))
            for seed in (1, 2, 3):
                step(optimizer, params, seed)
            results.append({f"{kind.__name__}({options})": outcome(optimizer, params)})
        assert_close(*results, check_device=False)


def test_a_parameter_that_has_missed_a_step(device):
    results = []
    for place in (device, "cpu"):
        params = parameters(place)
        optimizer = AdamW(params, lr=0.1)
        step(optimizer, params, 1)
        params[1].grad = None
        optimizer.step()
        step(optimizer, params, 2)
        results.append(outcome(optimizer, params))
    assert_close(*results, check_device=False)


@pytest.mark.parametrize("kind", [AdamW, SGD, Adagrad])
def test_scaled_gradients_a_skipped_step_and_a_tensor_lr(kind, device):
    results = []
    for place in (device, "cpu"):
        params = parameters(place)
        optimizer = kind(params, lr=torch.tensor(0.1).to(place), fused=True)
        for seed, found_inf in enumerate([0.0, 1.0, 0.0], 1):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(found_inf)
            step(optimizer, params, seed)
        results.append(outcome(optimizer, params))
    assert_close(*results, check_device=False)


def test_a_schedule_compiles_nothing_new(device):
    results = []
    for place in (device, "cpu"):
        params = parameters(place)
        optimizer = AdamW([{"params": params[:2]}, {"params": params[2:]}], fused=True)
        for seed, rates in enumerate([(0.1, 0.2), (0.3, 0.2), (0.5, 0.5), (0, 1), (1, 0.1)]):
            if seed == 2:
                compiled = count("CompileTime")
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
            step(optimizer, params, seed)
        assert count("CompileTime") == compiled
        results.append(outcome(optimizer, params))
    assert_close(*results, check_device=False)


def test_state_moves_between_the_cpu_and_the_device(device):
    params = parameters("cpu")
    optimizer = AdamW(params, lr=0.1, fused=True)
    step(optimizer, params, 1)
    moved, resumed = params, optimizer
    for seed, place in enumerate([device, "cpu"], 2):
        state = copy.deepcopy(resumed.state_dict())
        moved = [param.detach().to(place).requires_grad_() for param in moved]
        resumed = AdamW(moved, fused=True)
        resumed.load_state_dict(state)
        step(resumed, moved, seed)
        step(optimizer, params, seed)
    assert_close(outcome(resumed, moved), outcome(optimizer, params))


def test_a_compiled_function_between_steps_that_are_not_synced(device):
    def first_squared(params):
        return params[0].square().sum()

    results = []
    for place, fn in (
        (device, torch.compile(first_squared, backend="openxla")),
        ("cpu", first_squared),
    ):
        params = parameters(place)
        optimizer = AdamW(params, lr=0.1, fused=True)
        for seed in (1, 2):
            give_gradients(params, seed)
            optimizer.step()
            with torch.no_grad():
                loss = fn(params)
        torch_xla.sync()
        results.append([loss, *outcome(optimizer, params)])
    assert_close(*results, check_device=False)


def test_a_step_reuses_the_buffers_of_parameters_and_state(device):
    params = parameters(device)
    optimizer = AdamW(params, lr=0.1, amsgrad=True, fused=True)
    step(optimizer, params, 1)
    metrics.clear_all()
    optimizer.param_groups[0]["maximize"] = True  # the count is taken as a new program compiles
    step(optimizer, params, 2)
    assert metrics.metric_data("InputOutputAliasCount")[1] == 5 * len(params)


def test_state_of_another_shape_is_refused(device):
    params = parameters(device)
    optimizer = Adagrad(params, fused=True)
    optimizer.state[params[0]]["sum"] = torch.zeros(2).to(device)
    with pytest.raises(RuntimeError, match="the parameter's shape"):
        step(optimizer, params, 1)


@pytest.mark.parametrize(
    ("norm_type", "foreach", "first"),
    [(2, True, 1.0), (math.inf, True, 9.0), (2, True, math.nan), (1, None, math.nan)],
)
def test_clipping(norm_type, foreach, first, device):
    metrics.clear_all()
    results = []
    for place in (device, "cpu"):
        params = parameters(place)
        give_gradients(params, 1)
        params[1].grad = torch.tensor(first).to(place)
        norm = torch.nn.utils.clip_grad_norm_(iter(params), 2.0, norm_type, foreach=foreach)
        torch.nn.utils.clip_grad_value_(params, 0.3, foreach=foreach)
        torch_xla.sync()
        results.append([norm, *(param.grad for param in params)])
    assert ops_run_on_host() == []
    assert_close(*results, check_device=False, equal_nan=True)
