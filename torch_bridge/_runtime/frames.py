"""The private API by which torch.compile takes over the calls that a compiled function makes.

It traces a call into its caller's graph if it can. If not, it ends that graph, lets the call run,
and tries again on each Python frame that opens.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import symbolic_convert

from torch_bridge._runtime.dispatcher import never_compile

Function = TypeVar("Function", bound=Callable[..., Any])

# What would compile the next frame, or None outside a compiled function and in `uncompiled` ones.
frame_compiler = eval_frame.get_eval_frame_callback
end_graph = torch._dynamo.graph_break


def uncompiled(fn: Function) -> Function:
    """Once a graph has ended, neither `fn` nor what it calls is compiled."""
    never_compile(fn)
    return fn


def passed_over(fn: Function) -> Function:
    """Once a graph has ended, `fn` is not compiled, but what it calls is."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(fn.__code__, strategy)
    return fn


@passed_over
def call_compiled(compiler: Any, fn: Callable[[], Any]) -> Any:
    """Call `fn` from an `uncompiled` function, under the `frame_compiler` of that one's caller."""
    before = eval_frame.set_eval_frame(compiler)
    try:
        return fn()
    finally:
        eval_frame.set_eval_frame(before)


@torch.compiler.assume_constant_result
def may_end_graph() -> bool:
    """False under `fullgraph=True` and its kin."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator is not None and not (translator.one_graph or translator.error_on_graph_break)


def around_step(
    kind: type[torch.optim.Optimizer], make: Callable[[Any], Any]
) -> contextlib.ExitStack:
    """Put `make(body)` in place of the body of `kind.step`, until the result is closed.

    torch copies `step` into each subclass, and a scheduler into the optimizer. All those copies
    find the body in one cell, which belongs to the decorator that turns autograd off.
    """

    def is_decorator(fn: Any) -> bool:
        return getattr(getattr(fn, "__code__", None), "co_name", None) == "_use_grad"

    undo = contextlib.ExitStack()
    if is_decorator(step := inspect.unwrap(kind.step, stop=is_decorator)):
        cell = step.__closure__[step.__code__.co_freevars.index("func")]
        undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
        cell.cell_contents = make(cell.cell_contents)
    return undo
