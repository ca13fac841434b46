"""Views know the layout that they have on the CPU, and are copied where the CPU copies them."""

import contextlib

import pytest
import torch
import torch_xla
from torch.overrides import TorchFunctionMode
from torch_xla.debug import metrics

import torch_bridge
from counters import count
from reference import assert_same

pytestmark = pytest.mark.usefixtures("fixes")

VIEWS = {
    "whole": lambda x: x.view(2, 12),
    "rows": lambda x: x[1:],
    "one row": lambda x: x[1:2, 1:],
    "columns": lambda x: x[:, 1:],
    "steps": lambda x: x[:, ::2],
    "transposed": lambda x: x.t(),
    "transposed back": lambda x: x.t().transpose(0, 1),
    "permuted": lambda x: x.view(2, 2, 6).permute(1, 0, 2),
    "expanded": lambda x: x[0].expand(2, 6),
    "diagonal": lambda x: x.diagonal(1),
    "windows": lambda x: x.unfold(1, 3, 1),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "part": lambda x: x.split([1, 3])[1],
    "unbound": lambda x: x.unbind(1)[2].unsqueeze(0).squeeze(0),
    "strided": lambda x: x.as_strided((2, 3), (1, 2), 1),
    "detached": lambda x: x[:, 1:].detach(),
    "data": lambda x: x.t().data,
    "transposed in place": lambda x: x.detach().t_(),
    "swapped in place": lambda x: x.detach().transpose_(0, 1).unsqueeze_(0),
    "as integers": lambda x: x.view(torch.int32)[:, 1:],
    "as complex": lambda x: torch.view_as_complex(x.detach().view(4, 3, 2))[:, 1:],
    "as bytes": lambda x: x[1:].view(torch.uint8)[:, :4],
    "of a product": lambda x: (x.view(2, 2, 6) @ x.t())[..., :2],
    "empty": lambda x: x[:, :0],
    "0-d": lambda x: x[1, 2],
}
COPIERS = [
    lambda x: x.contiguous(),
    lambda x: x.contiguous(memory_format=torch.contiguous_format),
    torch.ops.aten.contiguous,
    lambda x: x.reshape(-1),
    lambda x: x.reshape(1, *x.shape),
    lambda x: x.reshape_as(x.new_empty(x.numel())),
    torch.flatten,
    torch.ravel,
]


def ramp(device):
    return torch.arange(24.0).view(4, 6).clone().to(device)


def shares(x, y):
    return torch._C._storage_id(x) == torch._C._storage_id(y)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
def test_a_copy_is_made_where_the_cpu_makes_one(view, mode, device):
    def outcome(device):
        with mode():
            x = view(ramp(device))
            return x.is_contiguous(), [(shares(x, y := f(x)), y.shape) for f in COPIERS]

    assert outcome(device) == outcome("cpu")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_write_reaches_only_what_shares_memory(mode, device):
    def written(device):
        x = ramp(device)
        with mode():
            labels = x[:, 1:].contiguous()
            labels[labels == 3] = -100
            x[:, ::2].reshape(-1).neg_()
            flat = x.detach().t().flatten().add_(1)
        return x, labels, flat

    assert_same(written(device), written("cpu"))


def test_a_write_to_the_copy_spoils_no_saved_tensor(device):
    def gradient(device):
        x = (ramp(device) / 24).requires_grad_()
        y = x.exp().t()
        (y.contiguous().mul_(2).sum() + y.reshape(-1).relu_().sum()).backward()
        return x.grad

    assert_same(gradient(device), gradient("cpu"))


def test_a_view_that_the_cpu_refuses_still_runs(device):
    flat = ramp(device).t().view(-1)
    assert [flat.is_contiguous(), flat[::2].is_contiguous()] == [True, False]
    assert_same(flat[::2].contiguous(), ramp("cpu").t().reshape(-1)[::2])


def test_a_bad_shape_is_not_blamed_on_the_fix(device):
    with pytest.raises(RuntimeError, match="invalid for input") as refusal:
        ramp(device).t().reshape(5)
    assert "torch_bridge" not in str(refusal.value)


def test_asking_runs_nothing_and_a_copy_adds_no_node(device):
    x = ramp(device)
    torch_xla.sync()
    runs = count("ExecuteTime")
    metrics.clear_counters()
    view = x.detach().t()
    texts = [torch_xla._XLAC._get_xla_tensors_text([y]) for y in (view, view.contiguous())]
    assert texts[0] == texts[1]
    assert count("ExecuteTime") == runs


class Tagged(torch.Tensor):
    pass


def test_overrides_see_torchs_own_method(device):
    class Recording(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, views = [], [ramp(where).t() for where in ("cpu", device)]
    with Recording():
        answers = [view.is_contiguous() for view in views]
    assert answers == [False, False]
    assert seen == [torch._C.TensorBase.is_contiguous] * 2

    tagged = views[1].as_subclass(Tagged)
    assert type(tagged.contiguous()) is Tagged
    assert not shares(tagged, tagged.contiguous())


def test_disabling_leaves_the_class_as_it_was():
    with torch_bridge.enabled(only=[]):
        assert not {"contiguous", "is_contiguous", "stride", "__copy__"} & vars(torch.Tensor).keys()


def flattened(x):
    return x.contiguous().view(-1) + x.t().contiguous().reshape(-1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.compile(f, backend="openxla", fullgraph=True),
        lambda f, x: torch.jit.script(f),
        lambda f, x: torch.jit.trace(f, x + 1, check_trace=False),
        lambda f, x: lambda x: torch.vmap(f)(x[None])[0],
    ],
    ids=["compile", "script", "trace", "vmap"],
)
def test_a_transformed_function_takes_a_view(transform, device):
    x = ramp(device)[:, 1:]
    run = transform(flattened, x)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same([run(x), run(x)], [flattened(ramp("cpu")[:, 1:])] * 2)


class Inheriting(torch.Tensor):
    def compact(self):
        return super().contiguous()


def every_form(x):
    first = x.compact() if isinstance(x, Inheriting) else torch.Tensor.contiguous(x)
    return first, flattened(x), x.is_contiguous(), x.stride()


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged, Inheriting])
def test_cpu_code_compiles_whole(kind):
    torch.compiler.reset()
    x = ramp("cpu").t().as_subclass(kind)
    run = torch.compile(every_form, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same([run(x), run(x)], [every_form(x)] * 2)
    torch.compiler.reset()
