"""softmax, forward and backward, from kernel.metal and helpers.metal alone."""

from pathlib import Path

import torch

from op_by_op import compile_metal  # On a Mac, this is torch.mps.compile_shader.

device = "mps" if torch.backends.mps.is_available() else "cpu"
torch.manual_seed(0)
TYPES = "typedef float In, Out, Grad;\n"
library = compile_metal(
    Path("helpers.metal").read_text() + TYPES + Path("kernel.metal").read_text()
)
GROUP, PER_THREAD, LOG = 256, 16, 0

for rows, n in [(3, 300), (2, 5000)]:
    x, dy = torch.randn(2, rows, n, device=device)
    y, dx, unused = torch.empty_like(x), torch.empty_like(x), x.new_empty(2)
    layout, grid = [1, 1, rows, n, n, 1], {"threads": rows * GROUP, "group_size": GROUP}
    if n <= GROUP * PER_THREAD:
        library.softmax_fits(x, y, layout, layout, rows, n, GROUP, LOG, **grid)
        library.softmax_backward_fits(y, dy, dx, *[layout] * 3, rows, n, GROUP, LOG, **grid)
    else:  # Each row is one chunk of n columns, so there are no partial results.
        library.softmax_loop(x, y, unused, layout, layout, n, 1, n, LOG, **grid)
        library.softmax_backward_loop(y, dy, dx, unused, *[layout] * 3, n, 1, n, LOG, **grid)

    # Times n, the values are of order 1, for which the tolerance is meant.
    expected = torch.softmax(x.requires_grad_(), -1)
    (expected_dx,) = torch.autograd.grad(expected, x, dy)
    torch.testing.assert_close((n * y, n * dx), (n * expected, n * expected_dx))
