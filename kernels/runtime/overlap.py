"""Refuse memory that a kernel must not touch, or on which it would race with itself."""

from operator import mul
from types import SimpleNamespace

import numpy as np
import torch

from .private import is_zero_tensor

_ADVICE = "Please clone() the tensor before performing the operation."


def refuse_freed(tensor: torch.Tensor) -> None:
    """Raise if a real tensor reaches past the end of its storage."""
    if not tensor.numel() or is_zero_tensor(tensor):
        return
    last = tensor.storage_offset() + sum(map(mul, tensor.shape, tensor.stride()))
    needed = (last - sum(tensor.stride()) + 1) * tensor.itemsize
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} needs {needed} bytes, but its storage has "
            f"{held}. It was freed or resized, as FSDP does to a parameter between its uses."
        )


def refuse_unwritable(destination: torch.Tensor) -> None:
    """Raise if PyTorch's own ops would refuse to write to this real tensor."""
    refuse_freed(destination)
    refuse_self_overlap(destination)
    if is_zero_tensor(destination):
        raise RuntimeError("ZeroTensors are immutable: clone() this one to write to it")
    if destination.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed"
        )


def refuse_self_overlap(destination: torch.Tensor) -> None:
    """Raise unless each dimension steps over everything that the faster ones cover."""
    if destination.is_contiguous():
        return
    reach = 0
    dims = zip(destination.stride(), destination.shape, strict=True)
    for stride, size in sorted(dim for dim in dims if dim[1] > 1):
        if stride <= reach:
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to "
                f"a single memory location, or its dimensions overlap. {_ADVICE}"
            )
        reach += stride * (size - 1)


def refuse_overlap(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Raise if writing one element of `destination` can change another element of `source`."""
    if source is destination or not same_storage(destination, source):
        return
    if _placement(source) == _placement(destination):
        return  # Each element is read by the thread that then writes it.
    try:
        pair = _addresses(destination), _addresses(source)
        shared = np.shares_memory(*pair, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor "
            f"refer to a single memory location: they overlap. {_ADVICE}"
        )


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Say whether the buffers behind two tensors have any byte in common."""
    first, second = a.untyped_storage(), b.untyped_storage()
    if a.is_mps:  # There, data_ptr() names a buffer and is no address.
        return first.data_ptr() == second.data_ptr()
    return -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes()


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    dims = zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True)
    steps = [(place, *dim) for place, dim in enumerate(dims) if dim[0] != 1]
    return tensor.data_ptr(), tensor.element_size(), steps


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """Return an array at the tensor's addresses. NumPy reasons about it and never reads it."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, True),
        "typestr": f"|V{tensor.element_size()}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
