"""Joins FlagGems' layer_norm kernels with autograd, so that the benchmark can time both passes."""

from typing import Any

import torch
from torch import Tensor


class GemsLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gems: Any, x: Tensor, shape: Any, w: Tensor, b: Tensor, eps: float
    ) -> Any:
        y, mean, rstd = gems.layer_norm(x, shape, w, b, eps)
        ctx.gems = gems
        ctx.save_for_backward(x, mean, rstd, w, b)
        return y

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Any:
        x, mean, rstd, w, b = ctx.saved_tensors
        dx, dw, db = ctx.gems.layer_norm_backward(
            *gradient, x, w.shape, mean, rstd, w, b, (True, True, True)
        )
        return None, dx, None, dw, db, None
