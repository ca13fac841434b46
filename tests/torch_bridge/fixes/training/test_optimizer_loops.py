"""The one node that stands for an optimizer's loop, against the CPU's loop."""

import copy

import numpy as np
import pytest
import torch
import torch_xla
from torch.optim import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop
from torch.testing import assert_close
from torch_xla.debug import metrics

from counters import count
from torch_bridge._runtime import xla

pytestmark = pytest.mark.usefixtures("fixes")
slow = pytest.mark.slow

CASES = [
    (AdamW, {"weight_decay": 0.3, "amsgrad": True}),
    (SGD, {"momentum": 0.9, "weight_decay": 0.3, "nesterov": True}),
    (RMSprop, {"centered": True, "momentum": 0.7, "weight_decay": 0.1}),
    (Adam, {"weight_decay": 0.3, "maximize": True, "betas": (0.3, 0.9)}),
    (SGD, {"momentum": 0.9, "dampening": 0.3}),
    (RMSprop, {}),
    (Adagrad, {"lr_decay": 0.1}),
    (Adadelta, {}),
    (Adamax, {}),
    (NAdam, {"weight_decay": 0.1}),
    (RAdam, {"betas": (0.9, 0.95), "weight_decay": 0.1, "decoupled_weight_decay": True}),
]
COMMON = [*CASES[:2], *(pytest.param(*case, marks=slow) for case in CASES[2:])]


def parameters(place, dtype=torch.float32, shapes=((3, 2), (), (0,), (3, 2))):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).to(place).requires_grad_() for shape in shapes]


def give_gradients(params):
    for param in params:
        param.grad = (torch.randn(param.shape) / 10).to(param.dtype).to(param.device)


def train(optimizer, params, steps=3):
    for _ in range(steps):
        give_gradients(params)
        optimizer.step()
        torch_xla.sync()
    return params, [param.grad for param in params], optimizer.state_dict()["state"]


def assert_like_cpu(program, device, **tolerances):
    assert_close(program(device), program("cpu"), check_device=False, **tolerances)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow)])
@pytest.mark.parametrize(("kind", "options"), COMMON)
def test_16_bit_steps_round_after_each_op(kind, options, dtype, device):
    def weight(place):
        # A size with no remainder, as the CPU's scalar loop rounds more often than its vector loop.
        params = parameters(place, dtype, [(256,)])
        eps = {} if kind is SGD else {"eps": 1e-3}
        train(kind(params, lr=0.03, **options, **eps), params, 7)
        return params[0].cpu()

    # A fused multiply-add can tip a rare rounding. Rounding once would tip dozens.
    assert (weight(device) != weight("cpu")).sum() <= 1


@pytest.mark.parametrize(("kind", "options"), COMMON)
def test_one_node_and_one_program_under_a_schedule(kind, options, device):
    def program(place):
        params = parameters(place)
        optimizer = kind(params, lr=np.float32(0.1), **options)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (7 - step) / 7)
        for step in range(8):
            if step == 2:
                compiled = count("CompileTime")
            give_gradients(params)
            optimizer.step()
            schedule.step()
            assert place == "cpu" or xla.graph_text(params).count("xla_ops::fused_") == 1
            torch_xla.sync()
        assert count("CompileTime") == compiled
        return params, optimizer.state_dict()["state"]

    assert_like_cpu(program, device)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_settings_in_optim_db(dtype, device):
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_optimizers import optim_db
    infos = [info for info in optim_db if info.optim_cls in dict(CASES)]
    assert len(infos) == 9
    for info in infos:
        for case in info.optim_inputs_func(device="cpu", dtype=dtype):

            def program(place, kind=info.optim_cls, options=case.kwargs):
                params = parameters(place, dtype, [(3, 2)])
                optimizer = kind(params, **copy.deepcopy(options), foreach=dtype == torch.float64)
                return {f"{kind.__name__}({options})": train(optimizer, params)}

            if dtype == torch.float32 or not torch.is_tensor(case.kwargs.get("lr")):
                assert_like_cpu(program, device)


@pytest.mark.parametrize(("kind", "options"), [CASES[1], pytest.param(*CASES[9], marks=slow)])
def test_parameters_that_join_late(kind, options, device):
    def program(place):
        params = parameters(place)
        optimizer = kind(params, lr=0.1, **options)
        train(optimizer, params[:2], 1)
        return train(optimizer, params, 2)

    assert_like_cpu(program, device)


@pytest.mark.parametrize(("kind", "options"), COMMON[2:])
def test_state_moves_between_the_cpu_and_the_device(kind, options, device):
    def program(places):
        params, saved = parameters("cpu"), None
        for place in places:
            params = [param.detach().to(place).requires_grad_() for param in params]
            optimizer = kind(params, lr=0.1, **options)
            if saved:
                optimizer.load_state_dict(saved)
            outcome = train(optimizer, params, 2)
            saved = copy.deepcopy(optimizer.state_dict())
        return outcome

    assert_close(program(["cpu", device, "cpu"]), program(["cpu"] * 3))


@pytest.mark.parametrize("kind", [AdamW, pytest.param(RMSprop, marks=slow)])
def test_counts_and_a_learning_rate_on_the_device(kind, device):
    def program(place):
        params = parameters(place)
        optimizer = kind(params, lr=torch.tensor(0.1).to(place), capturable=place != "cpu")
        outcome = train(optimizer, params)
        assert optimizer.state[params[0]]["step"].device == params[0].device
        return outcome

    assert_like_cpu(program, device)


def test_a_subclass_with_hooks_and_a_closure(device):
    class Halving(SGD):
        def step(self, closure):
            self.param_groups[0]["lr"] /= 2
            return super().step(closure)

    def program(place):
        [weight] = parameters(place, shapes=[(3,)])
        optimizer, seen, row = Halving([weight], lr=0.1), [], weight.detach()[1:]
        optimizer.register_step_post_hook(lambda *_: seen.append(row.clone()))

        def closure():
            optimizer.zero_grad()
            (loss := weight.square().sum()).backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)], seen

    assert_like_cpu(program, device)


def test_a_step_spoils_a_pending_backward_pass(device):
    params = parameters(device)
    give_gradients(params)
    loss = params[0].square().sum()
    SGD(params).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_differentiable_step_keeps_its_gradient(device):
    def program(place):
        [start] = parameters(place, shapes=[(3,)])
        weight = start.clone()
        weight.grad = start * 2
        optimizer = SGD([start], lr=0.1, differentiable=True)
        optimizer.param_groups[0]["params"] = [weight]
        optimizer.step()
        return torch.autograd.grad(weight.sum(), start)

    assert_like_cpu(program, device)


def test_a_step_reuses_the_buffers_of_parameters_and_state(device):
    params = [*map(torch.nn.Parameter, parameters(device, shapes=[(7,), (2, 7)]))]
    optimizer = RMSprop(params, momentum=0.5)
    train(optimizer, params, 1)
    metrics.clear_all()
    optimizer.param_groups[0]["maximize"] = True  # the count is taken as a new program compiles
    train(optimizer, params, 1)
    assert metrics.metric_data("InputOutputAliasCount")[1] == 3 * len(params)
