"""Turning the records of a fix into rules of kernels and hooks of wrappers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch_bridge._dispatch import schema, stacks
from torch_bridge._dispatch.blame import is_deliberate, name_the_fix, not_ours, passing_on
from torch_bridge._dispatch.fix import Binding, Fix, Kernel
from torch_bridge._dispatch.kernels import add_rule
from torch_bridge._dispatch.patching import add_hook
from torch_bridge._dispatch.planning import make_plan, taking_numbers
from torch_bridge._dispatch.stacks import Call, Height, Layer
from torch_bridge._graph.plans import Plan, remember, signature
from torch_bridge._runtime import xla
from torch_bridge._runtime.dispatcher import without_autocast
from torch_bridge._runtime.frames import passed_over

# A call that could add a module of ours goes to torch_xla if one of these is true of its arguments.
suspended_by: set[Callable[[tuple[Any, ...]], bool]] = set()
# The name of each fix that has computed an op.
fixes_used: set[str] = set()
# Each takes the name of a fix that is coming on and its layer for an op, and gives another layer.
layer_watchers: list[Callable[[str, Layer], Layer]] = []
# By the name of each fix that is on, whether it is strict.
installed: dict[str, bool] = {}
_choices: dict[frozenset[tuple[str, bool]], int] = {}


@functools.cache
def choice_of_fixes() -> int:
    """A number that stands for what is `installed`."""
    with stacks.lock:
        return _choices.setdefault(frozenset(installed.items()), len(_choices))


def install(fix: Fix, *, strict: bool) -> contextlib.ExitStack:
    """Put `fix` in place, or have it wait for its library. Closing the result takes it out."""
    start = functools.partial(_install, fix, strict)
    return start() if fix.library is None else fix.library.once_imported(start)


def _install(fix: Fix, strict: bool) -> contextlib.ExitStack:
    fix.bind_awaited()
    layer: Layer
    with contextlib.ExitStack() as undo:
        installed[fix.name] = strict
        choice_of_fixes.cache_clear()
        undo.callback(choice_of_fixes.cache_clear)
        undo.callback(installed.pop, fix.name, None)
        for b in (b for b in fix.bindings if b.provided()):
            if b.kind == "wrap":
                layer, height = functools.partial(_wrapping_rule, b, fix.name), Height.WRAPS
            else:
                layer = functools.partial(_computing_rule, b, fix.name, strict)
                height = Height.COMPUTES
            for watch in layer_watchers:
                layer = watch(fix.name, layer)
            undo.enter_context(add_rule(b.op, b.key, layer, height, fix.name))
        for p in fix.patches:
            layer = functools.partial(_hook, p.function, fix.name)
            undo.enter_context(add_hook(p.target, layer, Height.WRAPS, fix.name))
        undo.enter_context(fix.while_on())
        return undo.pop_all()


@functools.cache  # so that the plans outlast `disable()`
def _computing_rule(binding: Binding, fix: str, strict: bool, beneath: Kernel) -> Kernel:
    """Checks the arguments and chooses a plan once for each signature."""
    stock = taking_numbers(binding.op, beneath)
    traced = schema.traced_parameters(binding.op, binding.static)
    element_type = xla.element_type_reader()
    plans: dict[Any, Plan] = {}

    def rule(*values: Any) -> Any:
        if suspended_by and _is_suspended(values):
            return stock(*values)
        try:
            key = signature(values, traced, element_type)
            plan = plans.get(key)
        except (TypeError, AttributeError):  # a size that depends on the data is no plain number
            return stock(*values)
        try:
            if plan is None:
                plan = remember(plans, key, make_plan(binding, stock, values, strict=strict))
                if plan is not stock:
                    fixes_used.add(fix)
            return plan(*values)
        except Exception as error:
            if plan is not stock:
                name_the_fix(error, fix)
            raise

    return _sparing(binding, beneath, rule) if binding.spared and not strict else rule


def _sparing(binding: Binding, stock: Kernel, rule: Kernel) -> Kernel:
    """`rule`, after a look at dtypes alone. Reading shapes would double the cost of the call."""
    spared, second = frozenset(binding.spared), int(schema.begins_with_two_tensors(binding.op))

    def sparing(*values: Any) -> Any:
        dtype = getattr(values[0], "dtype", None)  # a number can stand for a tensor
        if dtype in spared and dtype is getattr(values[second], "dtype", None):
            try:
                return stock(*values)
            except RuntimeError:
                pass  # the CPU's error says best why
        return rule(*values)

    return sparing


@functools.lru_cache(maxsize=2**12)  # bounded, as some layers beneath come and go at every step
def _wrapping_rule(binding: Binding, fix: str, beneath: Kernel) -> Kernel:
    wants, function = schema.leading_parameters(binding.function), binding.function
    stock, has_keys = passing_on(beneath), binding.key != "XLA"
    if "op" in wants:
        function = functools.partial(function, binding.op)
    if "stock" in wants and ("keys" in wants or not has_keys):
        function = functools.partial(function, stock)
    if binding.key in ("XLA", "Functionalize"):
        function = without_autocast(function)
    gets_keys = "keys" in wants or not has_keys

    def rule(*values: Any) -> Any:
        if suspended_by and has_keys and _is_suspended(values):
            return beneath(*values)
        try:
            if gets_keys:
                return function(*values)
            if "stock" in wants:
                return function(functools.partial(stock, values[0]), *values[1:])
            return function(*values[1:])
        except Exception as error:
            _explain(error, fix)
            raise

    return rule


def _is_suspended(values: tuple[Any, ...]) -> bool:
    return any(applies(values) for applies in tuple(suspended_by))


def _hook(function: Call, fix: str, beneath: Call) -> Call:
    stock = passing_on(beneath)

    @passed_over
    def hook(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(stock, *args, **kwargs)
        except Exception as error:
            _explain(error, fix)
            raise

    return hook


def _explain(error: Exception, fix: str) -> None:
    """The CPU has not checked a wrapped call, so the function itself may refuse it."""
    name_the_fix(not_ours(error) if is_deliberate(error) else error, fix)
