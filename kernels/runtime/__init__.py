"""Layout planning, backend choice, and the wiring into autograd and torch.library."""
