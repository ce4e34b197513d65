"""The first stage of Triton's compiler, which turns a kernel into IR for the interpreter."""

import ast
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITFunction, TensorWrapper, create_function_from_signature

from ...watching import CannotRun
from ..interpreter import Argument, Kernel
from ..interpreter.accesses import Descriptor

H100 = GPUTarget("cuda", 90, 32)
_LIBRARY = str(Path(triton.__file__).parent) + os.sep
_PACKAGE = str(Path(__file__).parents[3]) + os.sep
# The other options change only how fast a kernel is.
_OPTIONS = ("num_warps", "num_ctas", "debug", "default_dot_input_precision", "enable_fp_fusion")
_MOST_VARIANTS = 256
_tree = lru_cache(maxsize=1024)(ast.parse)

one_at_a_time = threading.RLock()
# A fork waits its turn, or the child would inherit a lock that nobody releases.
os.register_at_fork(
    before=one_at_a_time.acquire,
    after_in_parent=one_at_a_time.release,
    after_in_child=one_at_a_time.release,
)


class Variant(NamedTuple):
    """A `@triton.jit` function, with what is known of its arguments at compile time."""

    function: Any
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    options: Any


@cache
def _backend() -> Any:
    return make_backend(H100)


def bind(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Variant, Any]:
    """Match a launch's arguments to the parameters, and refuse what Triton would."""
    if "op_by_op_binder" not in vars(function):
        binder = create_function_from_signature(function.signature, function.params, _backend())
        function.op_by_op_binder = binder
    debug = kwargs.get("debug", function.debug) or triton.knobs.runtime.debug
    # Asking Triton 3.9 for this default would print a warning.
    fuses = os.getenv("TRITON_DEFAULT_FP_FUSION") != "0"
    kwargs = {"enable_fp_fusion": fuses} | kwargs | {"debug": debug}
    bound, specialization, rest = function.op_by_op_binder(*args, **kwargs)
    options, signature, constants, _ = function._pack_args(
        _backend(), kwargs, bound, specialization, rest
    )
    return Variant(function, signature, constants, options), bound


def translate(variant: Variant) -> Kernel:
    """Return the interpreter's form of a kernel. An error in it raises as it does on a GPU."""
    function, signature, constants, options = variant
    if function.is_gluon():
        raise CannotRun(f"{function.__name__} is written in Gluon, which the interpreter lacks")
    chosen = {name: getattr(options, name) for name in _OPTIONS}
    source = function.cache_key
    outer = [scope.get(name) for (name, _), (_, scope) in function.used_global_vals.items()]
    # The text tells 1 from True and 0.0 from -0.0, and the values tell functions of one name apart.
    known = repr((signature, constants, chosen, outer, triton.knobs.language.fp32_default))
    key = source, known, *constants.values()
    with one_at_a_time:
        kernels = vars(function).setdefault("op_by_op_kernels", {})
        if key not in kernels:
            if len(kernels) >= _MOST_VARIANTS:
                del kernels[next(iter(kernels))]
            text = _stored_ir(variant, chosen, known)
            kernels[key] = Kernel(function.__name__, text, _LIBRARY, options.enable_fp_fusion)
        return kernels[key]


def _functions(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        value = value.value if isinstance(value, triton.language.constexpr) else value
        if isinstance(value, tuple):
            yield from _functions(value)
        elif isinstance(value, JITFunction):
            yield value


def _stored_ir(variant: Variant, chosen: dict[str, Any], known: str) -> str:
    """Making the IR takes longer than running it, so our own kernels' goes in Triton's cache.

    The IR names its source files, and a notebook's cell is another file in every process.
    """
    functions = [variant.function, *_functions(variant.constants.values())]
    if not all(f.fn.__code__.co_filename.startswith(_PACKAGE) for f in functions):
        return _generic_ir(variant, chosen)
    compiler = _LIBRARY, triton.__version__, triton.knobs.compilation.disable_line_info
    facts = compiler, _PACKAGE, known, [f.cache_key for f in functions]
    text = ""
    with suppress(OSError):  # The cache may be read-only, or full.
        folder = get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())
        if path := folder.get_file("generic.ttir"):
            return Path(path).read_text(encoding="utf-8")
        text = _generic_ir(variant, chosen)
        folder.put(text.encode(), "generic.ttir")
    return text or _generic_ir(variant, chosen)


@contextmanager
def _parsing_once() -> Iterator[None]:
    """Triton parses each function again for every variant of every kernel that calls it."""
    plain = JITFunction.parse
    JITFunction.parse = lambda self: _tree(self.src)  # type: ignore[method-assign]
    try:
        yield
    finally:
        JITFunction.parse = plain  # type: ignore[method-assign]


def _generic_ir(variant: Variant, chosen: dict[str, Any]) -> str:
    backend, context = _backend(), ir.context()
    # Without `debug`, the checks for overflow would be generated only to be thrown away.
    checks = chosen["debug"] and variant.options.sanitize_overflow
    options = backend.parse_options(chosen | {"sanitize_overflow": bool(checks)})
    ir.load_dialects(context)
    backend.load_dialects(context)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    source = ASTSource(variant.function, variant.signature, variant.constants)
    with _parsing_once():
        module = source.make_ir(H100, options, *helpers, context)
    backend.make_ttir(module, {}, options, H100.arch)
    # Triton has no switch for the generic form, but MLIR prints in it any module that is not valid,
    # as one with an attribute outside every dialect is not.
    module.set_attr("generic", ir.builder(context).get_bool_attr(True))
    return str(module)


# CPython keeps frames in chunks of 16 KiB, and maps or unmaps one whenever a call crosses an edge.
# A frame this large gets a chunk with room for all of Triton's recursion below it.
_generic_ir.__code__ = _generic_ir.__code__.replace(co_stacksize=2**15)


def arguments(variant: Variant, values: Sequence[Any]) -> list[Argument]:
    """List what the IR takes at run time, given a value for each of the function's parameters."""
    pairs = zip(variant.signature.items(), values, strict=True)
    return [item for (name, kind), value in pairs for item in _flatten(name, kind, value)]


def _flatten(name: str, kind: Any, value: Any) -> Iterator[Argument]:
    if isinstance(kind, tuple):
        for k, item in enumerate(zip(kind, value, strict=True)):
            yield from _flatten(f"{name}[{k}]", *item)
    elif kind.startswith("*"):
        yield Argument(name, "ptr", _memory(value))
    elif kind.startswith("tensordesc"):
        shape, strides = list(value.shape), list(value.strides)
        pads_with_nan = value.padding == "nan"
        yield Argument(name, "desc", Descriptor(_memory(value.base), shape, strides, pads_with_nan))
        yield from (Argument(name, "i32", size) for size in shape)
        yield from (Argument(name, "i64", stride) for stride in strides)
    elif kind != "constexpr":
        yield Argument(name, kind.replace("u", "i").replace("fp", "f"), value)


def _memory(pointer: Any) -> Tensor | int:
    if isinstance(pointer, TensorWrapper):
        return pointer.base
    return pointer if isinstance(pointer, Tensor | int) else pointer.data_ptr()
