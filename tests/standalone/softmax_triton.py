"""softmax, forward and backward, from kernel.py and helpers.py alone."""

import kernel
import torch
import triton.language as tl

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
BLOCK = 64

for rows, n in [(3, 50), (2, 150)]:
    x, dy = torch.randn(2, rows, n, device=device)
    y, dx = torch.empty_like(x), torch.empty_like(x)
    shape, strides = ((rows,), (n,), 1), ((n,), (1,))
    tile = {"LOG": False, "ROWS": 1, "BLOCK": BLOCK, "FLOAT": tl.float32}
    if n <= BLOCK:
        kernel.softmax_fits[(rows,)](x, y, shape, strides, strides, **tile)
        kernel.softmax_backward_fits[(rows,)](y, dy, dx, shape, *[strides] * 3, **tile)
    else:
        tile |= {"chunk": n, "SPLITS": 1, "PEEL": False, "STAGES": 1}
        kernel.softmax_loop[(rows,)](x, y, None, shape, strides, strides, **tile)
        kernel.softmax_backward_loop[(rows,)](y, dy, dx, None, shape, *[strides] * 3, **tile)

    expected = torch.softmax(x.requires_grad_(), -1)
    torch.testing.assert_close((y, dx), (expected, *torch.autograd.grad(expected, x, dy)))
