"""What `define` returns: a callable that is pickled as the variable that holds it."""

import inspect
import pickle
from collections.abc import Callable
from functools import update_wrapper
from typing import Any


def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that was made at run time, and so has no name under which pickle finds it."""
    frame: Any = inspect.currentframe()
    # The module whose top level is running, also where it has called a factory of ops.
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    frame_globals = frame.f_globals

    class Defined:
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        def __repr__(self) -> str:
            return f"<op {function.__name__}>"

        def __deepcopy__(self, memo: Any) -> "Defined":
            return self

        def __copy__(self) -> "Defined":
            return self

        def __reduce__(self) -> str:
            for name, value in frame_globals.items():
                if value is self:
                    return name
            raise pickle.PicklingError(
                f"cannot pickle the op {function.__name__}: assign it to a variable at the top "
                "level of the module that defines it"
            )

    # Dynamo counts recompilations per code object, so each op needs one of its own.
    Defined.__call__.__code__ = Defined.__call__.__code__.replace(co_name=function.__name__)
    handle = update_wrapper(Defined(), function)
    handle.__module__ = frame_globals.get("__name__", "__main__")
    return handle
