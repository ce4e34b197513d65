"""cross_entropy's mean, forward and backward, from kernel.metal and helpers.metal alone."""

from pathlib import Path

import torch

from op_by_op import compile_metal  # On a Mac, this is torch.mps.compile_shader.

device = "mps" if torch.backends.mps.is_available() else "cpu"
torch.manual_seed(0)
TYPES = "typedef float Logit, Weight, Loss; typedef long Target;\n"
library = compile_metal(
    Path("helpers.metal").read_text() + TYPES + Path("kernel.metal").read_text()
)
GROUP, SMOOTHING = 256, 0.1

for rows, n in [(3, 50), (3, 1000)]:  # The same kernel takes a row that fits and a row that loops.
    x, target = torch.randn(rows, n, device=device), torch.tensor([n - 1, -100, 7], device=device)
    grad, loss, divisor = x.new_tensor(1.5), x.new_empty(()), x.new_empty(())
    sums, stats, dx = x.new_empty(rows, 2), x.new_empty(rows, 3), torch.empty_like(x)
    matrix, per_row, stats_layout, scalar = (
        [1, 1, rows, a, n, b] for a, b in [(n, 1), (1, 0), (3, 0), (0, 0)]
    )
    unused, problem = x.new_empty(4), [rows, n, -100, 0]  # There are no class weights.
    inputs = x, target, unused, matrix, per_row, scalar, problem, SMOOTHING

    library.cross_entropy_rows(
        *inputs, unused, sums, stats, unused, scalar, stats_layout, GROUP, 1, True,
        threads=rows * GROUP, group_size=GROUP,
    )  # fmt: skip
    library.cross_entropy_reduce(sums, loss, divisor, rows, True, threads=GROUP, group_size=GROUP)
    saved = grad, stats, divisor, scalar, stats_layout, True
    library.cross_entropy_backward(
        *inputs, *saved, dx, target, matrix, per_row, True, False, threads=rows * n
    )

    x.requires_grad_()
    expected = torch.nn.functional.cross_entropy(x, target, label_smoothing=SMOOTHING)
    torch.testing.assert_close((loss, dx), (expected, *torch.autograd.grad(expected, x, grad)))
