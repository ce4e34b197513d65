"""`kernels.op`, and what it supplies: the choice of backend, autograd and `torch.library`."""
