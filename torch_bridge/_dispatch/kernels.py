"""Turning a binding into a kernel for torch's dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._dispatch import schema
from torch_bridge._dispatch.fix import Binding, Kernel
from torch_bridge._dispatch.planning import make_plan
from torch_bridge._graph.plans import Plan, remember, signature
from torch_bridge._graph.scalars import as_tensor
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import OpOverload, never_compile, parameters_of

# While this holds anything, every call that could add a module of ours goes to torch_xla.
suspended_by: set[object] = set()

_XLA = torch.DispatchKeySet(torch.DispatchKey.XLA)
_fixes_used: set[str] | None = None


def record_fixes_used() -> set[str]:
    """A set that gains the name of each fix that serves a call, for kernels made from now on."""
    global _fixes_used
    _fixes_used = set()
    return _fixes_used


@functools.cache
def kernel_for(binding: Binding, fix: str, strict: bool) -> Callable[..., Any]:
    """The kernel of `binding`. Call this while the kernel that it replaces is still in place."""
    if binding.kind == "route":
        kernel = _routing_kernel(binding)
    elif binding.key != "XLA":
        kernel = _upper_kernel(binding)
    elif binding.kind == "intercept":
        kernel = _intercepting_kernel(binding)
    else:
        kernel = _planning_kernel(binding, fix, strict)
    if _fixes_used is not None and (binding.key != "XLA" or binding.kind in ("route", "intercept")):
        kernel = _recording(kernel, fix, _fixes_used)
    # Or torch.compile would trace the kernel whenever its function runs an op eagerly.
    never_compile(kernel)
    return kernel


def kernel_at(op: OpOverload, key: str) -> Callable[..., Any]:
    """The kernel that `op` has for `key` now. It takes the dispatch keys first."""
    return torch.library.get_kernel(op, key).call_boxed


def _stock_kernel(op: OpOverload) -> Kernel:
    return schema.by_position(op, functools.partial(kernel_at(op, "XLA"), _XLA))


def _taking_numbers(op: OpOverload, stock: Kernel) -> Kernel:
    """The dispatcher hands us `x * 2` with a number for a tensor, but takes none back."""
    if [str(parameter.type) for parameter in parameters_of(op)[:2]] != ["Tensor", "Tensor"]:
        return stock

    def kernel(left: Any, right: Any, *rest: Any) -> Any:
        if not isinstance(right, torch.Tensor):
            right = as_tensor(right, beside=left)
        elif not isinstance(left, torch.Tensor):
            left = as_tensor(left, beside=right)
        return stock(left, right, *rest)

    return kernel


def _planning_kernel(binding: Binding, fix: str, strict: bool) -> Callable[..., Any]:
    """Checks the arguments and chooses a plan once for each signature."""
    stock = _taking_numbers(binding.op, _stock_kernel(binding.op))
    complete = schema.with_defaults(binding.op)
    traced = schema.traced_parameters(binding.op, binding.static)
    element_type = xla.element_type_reader()
    plans: dict[Any, Plan] = {}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        values = complete(args, kwargs)
        if suspended_by:
            return stock(*values)
        try:
            key = signature(values, traced, element_type)
            plan = plans.get(key)
        except (TypeError, AttributeError):  # a size that depends on the data is no plain number
            return stock(*values)
        try:
            if plan is None:
                plan = remember(plans, key, make_plan(binding, stock, values, strict=strict))
                if _fixes_used is not None and plan is not stock:
                    _fixes_used.add(fix)
            return plan(*values)
        except Exception as error:
            if plan is not stock:
                _name_the_fix(error, fix)
            raise

    return kernel


def _intercepting_kernel(binding: Binding) -> Callable[..., Any]:
    complete, function = schema.with_defaults(binding.op), binding.function
    if schema.takes_stock(function):
        function = functools.partial(function, _stock_kernel(binding.op))
    return lambda *args, **kwargs: function(*complete(args, kwargs))


def _upper_kernel(binding: Binding) -> Callable[..., Any]:
    """A kernel above the device's own, such as autograd's."""
    op, function = binding.op, binding.function
    complete, takes_stock = schema.with_defaults(op), schema.takes_stock(function)
    replaced = stock = schema.by_position(op, kernel_at(op, binding.key), leading=1)
    if binding.kind == "around_autograd":
        stock = schema.by_position(op, kernel_at(op, "AutogradCPU"), leading=1)

    def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        values = complete(args, kwargs)
        if suspended_by:
            return replaced(keys, *values)
        return (
            function(functools.partial(stock, keys), *values) if takes_stock else function(*values)
        )

    return kernel


def _routing_kernel(binding: Binding) -> Callable[..., Any]:
    stock = kernel_at(binding.op, binding.key)
    return lambda *args, **kwargs: binding.function(binding.op, stock, *args, **kwargs)


def _recording(kernel: Callable[..., Any], fix: str, used: set[str]) -> Callable[..., Any]:
    def recording_kernel(*args: Any, **kwargs: Any) -> Any:
        used.add(fix)
        return kernel(*args, **kwargs)

    return recording_kernel


def _name_the_fix(error: Exception, fix: str) -> None:
    """Add to the message in place, so that the error keeps its type and its traceback."""
    origin = "Raised in torch_bridge's fix"
    if len(error.args) == 1 and isinstance(error.args[0], str) and origin not in error.args[0]:
        advice = f"`enable(skip=[{fix!r}])` leaves the op to torch_xla"
        error.args = (f"{error.args[0]}\n{origin} {fix!r}; {advice}.",)
