"""Two ways to run an existing model on our kernels: `patched` and `fuse`."""
