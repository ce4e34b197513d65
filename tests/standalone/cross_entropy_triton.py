"""cross_entropy's mean, forward and backward, from kernel.py and helpers.py alone."""

import kernel
import torch
import triton
import triton.language as tl

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
BLOCK = 64

for rows, n in [(3, 50), (3, 150)]:  # The same kernel takes a row that fits and a row that loops.
    x, target = torch.randn(rows, n, device=device), torch.tensor([n - 1, -100, 7], device=device)
    grad, loss, divisor = x.new_tensor(1.5), x.new_empty(()), x.new_empty(())
    sums, stats, dx = x.new_empty(rows, 2), x.new_empty(rows, 3), torch.empty_like(x)
    shape, blocks = ((rows,), (n,), 1), triton.cdiv(n, BLOCK)
    matrix, per_row, stats_strides, scalar = ((n,), (1,)), ((1,), (0,)), ((3,), (0,)), ((0,), (0,))
    inputs, strides = (x, target, None), (matrix, per_row, scalar)
    options = {"smoothing": 0.1, "ignore_index": -100}
    options |= {"PEEL": False, "ROWS": 1, "BLOCK": BLOCK, "FLOAT": tl.float32}

    kernel.cross_entropy_rows[(rows,)](
        inputs, sums, stats, None, shape, strides, scalar, stats_strides,
        chunk=n, splits=1, REDUCE=True, SPLITS=1, SPREAD=True, STAGES=1, **options,
    )  # fmt: skip
    kernel.cross_entropy_reduce[(1,)](sums, loss, divisor, rows, BLOCK)
    kernel.cross_entropy_backward[(rows * blocks,)](
        inputs, (grad, stats, divisor), (dx, None), shape, strides, (scalar, stats_strides),
        (matrix, matrix), blocks=blocks, **options,
    )  # fmt: skip

    expected = torch.nn.functional.cross_entropy(x.requires_grad_(), target, label_smoothing=0.1)
    torch.testing.assert_close((loss, dx), (expected, *torch.autograd.grad(expected, x, grad)))
