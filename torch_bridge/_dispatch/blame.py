"""Naming the fix in an error, unless the error is the program's own or torch_xla's."""

import dis
from collections.abc import Callable
from typing import Any, TypeVar

from torch_bridge._runtime.frames import passed_over

Error = TypeVar("Error", bound=BaseException)
_SETTLED = "_torch_bridge_settled"


def name_the_fix(error: Exception, fix: str) -> None:
    """Add to the message in place, so that the error keeps its type and its traceback."""
    if _SETTLED not in vars(error) and len(error.args) == 1 and isinstance(error.args[0], str):
        advice = f"`enable(skip=[{fix!r}])` leaves the op to torch_xla"
        error.args = (f"{error.args[0]}\nRaised in torch_bridge's fix {fix!r}; {advice}.",)
    not_ours(error)  # for the fixes that called this one


def is_deliberate(error: Exception) -> bool:
    """Whether a `raise` statement made `error`, as one does that refuses a caller's arguments."""
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    return bool(step and step.tb_frame.f_code.co_code[step.tb_lasti] == dis.opmap["RAISE_VARARGS"])


def not_ours(error: Error) -> Error:
    """Keep any fix from being named in `error`."""
    vars(error)[_SETTLED] = True
    return error


def passing_on(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with no fix named in its errors."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            not_ours(error)
            raise

    return call


passed_over(passing_on(print))  # all such calls share their code
