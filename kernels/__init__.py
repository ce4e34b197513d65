"""Op by Op: PyTorch operators as Triton and Metal kernels. Only these names are public."""

if __name__ == "kernels":
    from .alias import redirect

    # Found by the folder's name. This module is thrown away, and imports the rest from `op_by_op`.
    __spec__, __package__ = redirect(), "op_by_op"

from .backends.metal import compile_metal
from .bench import benchmark
from .checking import check
from .elementwise.define import define
from .models.fusing import fuse, register_swap
from .models.patching import patched
from .ops import (
    AdamW,
    add_rms_norm,
    celu,
    clamp,
    clamp_,
    clamp_max,
    clamp_max_,
    clamp_min,
    clamp_min_,
    contiguous,
    copy_,
    cross_entropy,
    dropout,
    elu,
    embedding,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    huber_loss,
    layer_norm,
    leaky_relu,
    linear,
    linear_cross_entropy,
    log_softmax,
    matmul,
    relu,
    rms_norm,
    rope,
    scaled_dot_product_attention,
    selu,
    sgn,
    sgn_,
    silu,
    softmax,
    softshrink,
    swiglu,
)
from .runtime.choice import available_backends, backend, device
from .runtime.op import op

__all__ = [
    "AdamW",
    "add_rms_norm",
    "available_backends",
    "backend",
    "benchmark",
    "celu",
    "check",
    "clamp",
    "clamp_",
    "clamp_max",
    "clamp_max_",
    "clamp_min",
    "clamp_min_",
    "compile_metal",
    "contiguous",
    "copy_",
    "cross_entropy",
    "define",
    "device",
    "dropout",
    "elu",
    "embedding",
    "fuse",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "huber_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "op",
    "patched",
    "register_swap",
    "relu",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "selu",
    "sgn",
    "sgn_",
    "silu",
    "softmax",
    "softshrink",
    "swiglu",
]
