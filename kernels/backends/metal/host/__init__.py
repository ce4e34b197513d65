"""Run Metal source without a Mac: the same text, compiled as C++ and executed on CPU tensors.

    translate.py   rewrites what is not C++ in a Metal source, and finds its kernels
    build.py       finds a compiler, runs it and caches what it makes
    library.py     the call interface of `torch.mps.compile_shader`
    arguments.py   checks each argument against the kernel's signature
    scheduler.c    runs the grid, with barriers and SIMD operations on fibers
    include/       the stand-in for Metal's types and standard library

A run checks formulas, indexing, rounding, argument types and barriers. It does not show that
Apple's compiler accepts the source, how accurate Apple's maths is, or anything about speed.
A pointer must name an address space, but the name is then erased: passing a `device` pointer as a
`thread` one goes unnoticed, and functions cannot be overloaded on it. A vector in a struct has the
alignment of its elements, and there are no swizzles such as `.xy`.

As on an Apple GPU, arithmetic, comparisons and maths functions take a subnormal float or bfloat for
zero, and flush such a result. Loads, stores, conversions and changes of sign keep the bits, and
half keeps its subnormals. `a * b + c` on floats is contracted to a fused multiply-add. The compiler
may contract across statements as well, and an x86-64 CPU without AVX2 never contracts.
"""

from .build import compiler
from .library import compile_shader, reversed_threads

__all__ = ["compile_shader", "compiler", "reversed_threads"]
