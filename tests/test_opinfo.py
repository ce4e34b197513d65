"""PyTorch's own test inputs (its OpInfo database) through our kernels, forward and backward.

The oracle is the installed PyTorch on the CPU. Its call in the sample's dtype gives the dtype, the
strides or the exception. Its call in float64 gives the values, because its half-precision paths
round more often than ours. Tolerances are the defaults of `torch.testing.assert_close`.

Metal and a GPU run every input in every dtype. Triton's interpreter, which is slow, runs every
sample input in every dtype, and deals out the further reference inputs among dtypes that have the
same list, so that each runs in one of them.
"""

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from family_marks import FAMILIES, of_family
from op_table import TWINS, thorough
from torch.utils._pytree import tree_leaves, tree_map_only

import op_by_op as kernels
from op_by_op.ops.case_types import COMPLEX, FLOATS
from op_by_op.ops.dropout import reference

# Nothing is skipped: where an exclusion applies, the test asserts what happens in its place.
EXCLUSIONS = {
    "float64 on Metal": (
        "Metal has no 64-bit floats, so the call must raise. A sample that only asks for a float64 "
        "result then runs with float32."
    ),
    "complex32": "Neither backend has this dtype, so the call must raise.",
    "complex inputs": (
        "Only sgn, cumsum and the copies take complex tensors. silu, softmax, log_softmax, "
        "rms_norm, matmul and linear must raise."
    ),
    "integer products": "matmul and linear must raise for integers, as PyTorch's do on CUDA.",
    "out=": (
        "The shrinks, gelu, softmax, log_softmax and linear have the documented signatures of "
        "torch.nn.functional, which have no out. Passing it must raise."
    ),
    "cumsum_": "There is no in-place cumsum, since its out may be its input.",
    "overlapping destination": (
        "PyTorch lets some in-place calls write twice to one address, and the result depends on "
        "the order. Ours must raise and write nothing."
    ),
    "scalar bound": (
        "OpInfo lists a Python number as an error input of clamp_min and clamp_max, but PyTorch "
        "accepts it. Ours must give the same result."
    ),
    "non-finite complex": (
        "Which part of sgn is NaN at an infinite or NaN input depends on PyTorch's loop. Ours must "
        "be NaN in one part at least."
    ),
    "complex gradient": (
        "sgn's gradient is a difference that cancels, divided by the input's magnitude. It is "
        "compared after multiplying by that magnitude."
    ),
    "attention's limits": "Attention takes no float64, so such a call must raise.",
    "dropout's mask": (
        "Our masks are not PyTorch's. For dropout, and for attention with dropout, the oracle is "
        "PyTorch's arithmetic with our mask, made by a separate Philox in integer ops."
    ),
    "attention's rounding": (
        "Fused attention rounds the probabilities, so an element that cancels keeps the error of "
        "its larger terms, in PyTorch's kernels too. The relative tolerance applies to the "
        "tensor's largest element, and float32 has the absolute tolerance that OpInfo gives this "
        "op, 5e-5. The oracle is PyTorch's fused kernel, which has no gradient for the mask, so "
        "other tests check that one."
    ),
    "embedding's options": "embedding has neither max_norm nor sparse, so such a call must raise.",
    "linear_cross_entropy's limits": (
        "It takes neither class probabilities nor a weight of over two dimensions, so such a call "
        "must raise. It has no options argument, so samples run without theirs."
    ),
    "rounded logits": (
        "linear_cross_entropy rounds the logits and their gradient, as PyTorch does, so its 16-bit "
        "results are compared as attention's are."
    ),
    "strides": (
        "The strides of gradients, of empty results and of size-1 dimensions are not compared, "
        "since PyTorch's own ops follow no common rule."
    ),
}

BYTES, WORDS = (torch.uint8, torch.int8), (torch.int16, torch.int32, torch.int64)
BOOL = (torch.bool,)
DOUBLES = (torch.float64, torch.complex128)


@dataclass(frozen=True)
class Entry:
    """One entry of the database, with our function and PyTorch's for its inputs."""

    family: str
    name: str
    ours: Callable
    theirs: Callable
    dtypes: tuple
    in_place: tuple[Callable, Callable] | None
    out: bool
    references: bool

    @property
    def info(self):
        return database()[self.name]


def prepared(family, row):
    pair = [row.adapt(getattr(home, row.op)) for home in (kernels, TWINS)]
    in_place = None
    if row.in_place == "flag":
        in_place = tuple(partial(f, inplace=True) for f in pair)
    elif row.in_place == "method":
        in_place = tuple(getattr(home, f"{row.op}_") for home in (kernels, torch.Tensor))
    name = row.entry or f"nn.functional.{row.op}"
    return Entry(family, name, *pair, row.dtypes, in_place, row.out, row.references)


ENTRIES = [prepared(name, row) for name, family in FAMILIES.items() for row in family.opinfo]
LINEAR_CROSS_ENTROPY = {e.ours for e in ENTRIES if e.family == "linear_cross_entropy"}
each_backend = pytest.mark.parametrize("backend", kernels.available_backends())
each_entry = pytest.mark.parametrize("entry", [of_family(e.family, e, id=e.name) for e in ENTRIES])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The samples provoke PyTorch's.


@cache
def database():
    """Import late, since it takes seconds. The import seeds the RNG and freezes backend flags."""
    with (
        torch.random.fork_rng([]),
        torch.backends.__allow_nonbracketed_mutation(),
        warnings.catch_warnings(action="ignore"),
    ):
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


# Each list of samples would search the whole call stack for a test of PyTorch's own, which is slow.
@mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None)
@mock.patch("torch.testing._internal.opinfo.core.extract_test_fn", lambda: None, create=True)
def inputs(entry, dtype, backend):
    """Return (args, kwargs) for each input that this backend runs in this dtype."""
    samples = list(entry.info.sample_inputs("cpu", dtype))
    if entry.references:
        # The reference inputs begin with the samples.
        further = list(entry.info.reference_inputs("cpu", dtype))[len(samples) :]
        alike = next(group for group in (FLOATS, BYTES, WORDS, COMPLEX, BOOL) if dtype in group)
        samples += further if thorough(backend) else further[alike.index(dtype) :: len(alike)]
    if dtype.is_complex:
        samples += entry.info.conjugate_sample_inputs("cpu", dtype)
    return [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def tensors(call):
    return [leaf for leaf in tree_leaves(call) if isinstance(leaf, torch.Tensor)]


def placed(tensor, device):
    """A copy on `device` with the same strides, offset and conj bit. `.to` would close the gaps."""
    if tensor.is_conj():
        return placed(tensor.conj(), device).conj()
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.as_strided((length,), (1,), 0).to(device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def widened(tensor):
    """The same values in float64, for the oracle."""
    if not inexact(tensor):
        return tensor.clone()
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float64), copy=True)
    # PyTorch's vector and scalar loops disagree on gradients at NaN. Gaps between the elements
    # select the scalar one, which agrees with CUDA.
    return torch.stack([wide, wide], -1)[..., 0] if tensor.isnan().any() else wide


def overlaps(tensor):
    if tensor.is_contiguous():
        return False
    extent = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    addresses = torch.arange(extent).as_strided(tensor.shape, tensor.stride())
    return bool(addresses.flatten().bincount().max() > 1)


def run(function, call, convert, in_place=False, track=False):
    """Call `function` on converted tensors. Return its result, and the tensors it was given."""
    args, kwargs = tree_map_only(torch.Tensor, convert, call)
    given = tensors((args, kwargs))
    if track:
        # A class weight beside class indices has no gradient in PyTorch.
        constant = kwargs.get("weight") if not all(map(inexact, given)) else None
        constant = kwargs.get("attn_mask", constant)  # Exclusion: attention's rounding.
        running = args[1:3] if function in (kernels.batch_norm, TWINS.batch_norm) else ()
        for tensor in given:
            tensor.requires_grad_(
                inexact(tensor) and all(tensor is not t for t in (constant, *running))
            )
    first = args[0]
    if in_place and first.requires_grad:  # Autograd lets nothing write to a leaf.
        first = first.new_empty_strided(first.shape, first.stride()).copy_(first)
    result = function(first, *args[1:], **kwargs)
    assert not in_place or result is first
    return result, given


def assert_matches(got, exact, what):
    got, exact = got.detach().cpu(), exact.detach().to(got.dtype)
    if got.shape == exact.shape and torch.equal(got, exact):
        return
    if got.is_complex():  # Exclusion: non-finite complex.
        got, exact = (torch.where(z.isnan(), torch.nan, z) for z in (got, exact))
    torch.testing.assert_close(got, exact, equal_nan=True, msg=lambda text: f"{what}: {text}")


def assert_matches_at_scale(got, exact, what):
    """Exclusion: attention's rounding."""
    rtol = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6}[got.dtype]
    atol = (5e-5 if got.dtype == torch.float32 else 1e-5) + rtol * exact.abs().max().item()
    got, exact = got.detach().cpu().double(), exact.detach()
    torch.testing.assert_close(got, exact, rtol=0, atol=atol, msg=lambda text: f"{what}: {text}")


def assert_identical(got, expected):
    if not torch.equal(got.cpu(), expected):
        torch.testing.assert_close(got.detach().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def steps(tensor):
    """Exclusion: strides."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [step for size, step in pairs if size > 1 and tensor.numel()]


def assert_refused(error, function, call, match=None):
    args, kwargs = tree_map_only(torch.Tensor, partial(placed, device=kernels.device()), call)
    with pytest.raises(error, match=match):
        function(*args, **kwargs)
    for after, before in zip(tensors((args, kwargs)), tensors(call), strict=True):
        assert_identical(after, before)


class Normalised(torch.autograd.Function):
    """total / l, with a backward that reads the result, as that of any fused attention does."""

    @staticmethod
    def forward(ctx, total, l):
        ctx.save_for_backward(out := total / l, l)
        return out

    @staticmethod
    def backward(ctx, dout):
        out, l = ctx.saved_tensors
        return dout / l, -(dout * out).sum(-1, keepdim=True) / l


# Each device has a generator of its own, and they should all be given the same samples.
SEED = torch.randint(2**31 - 1, (2,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
with_one_seed = mock.patch("op_by_op.ops.attention.op.draw_seed", SEED.to)


def dropped_attention(q, k, v, *, dropout_p, is_causal, enable_gqa=False):
    """Exclusion: dropout's mask. PyTorch's fused kernel cannot be given ours."""
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    s = q @ k.mT / q.shape[-1] ** 0.5
    if is_causal:
        s = s + torch.full_like(s, -torch.inf).triu(1)
    terms = (s - s.detach().amax(-1, keepdim=True)).exp()
    keep = reference.attention_mask(s.shape, SEED, dropout_p)
    total = (terms * reference.factors(keep, dropout_p, terms)) @ v
    return Normalised.apply(total, terms.sum(-1, keepdim=True))


def compare(ours, theirs, call, backend, in_place=False, out=False):
    """Hold one call of ours to PyTorch's: exception, dtype, strides, values and gradients."""
    place = partial(placed, device=kernels.device())
    is_attention = ours is kernels.scaled_dot_product_attention
    matches = assert_matches_at_scale if is_attention else assert_matches
    if is_attention and call[1]["dropout_p"]:  # Exclusion: dropout's mask.
        ours, theirs = with_one_seed(ours), dropped_attention
    if call[1].get("max_norm") or call[1].get("sparse"):  # Exclusion: embedding's options.
        return assert_refused(NotImplementedError, ours, call, "embedding has no")
    if ours in LINEAR_CROSS_ENTROPY:
        if call[0][1].dim() > 2 or inexact(call[0][2]):  # Exclusion: linear_cross_entropy's limits.
            return assert_refused(NotImplementedError, ours, call)
        matches = assert_matches if call[0][0].itemsize > 2 else assert_matches_at_scale
    if in_place and overlaps(call[0][0]):  # Exclusion: overlapping destination.
        return assert_refused(RuntimeError, ours, call)
    try:
        own, _ = run(theirs, call, partial(placed, device="cpu"), in_place)
    except RuntimeError as error:
        assert in_place, error  # The result has another shape or kind than the destination.
        return assert_refused(type(error), ours, call)
    if backend == "metal" and own.dtype in DOUBLES:  # Exclusion: float64 on Metal.
        on_mps = kernels.device().type == "mps"  # There, PyTorch refuses to allocate the result.
        assert_refused(TypeError, ours, call, "support float64" if on_mps else "64-bit floats")
        if "dtype" in call[1]:
            compare(ours, theirs, (call[0], {**call[1], "dtype": torch.float32}), backend)
        return

    got, given = run(ours, call, place, in_place, track=True)
    wide_call = call
    if "dtype" in call[1]:
        wide_call = call[0], {**call[1], "dtype": widened(own).dtype}
    exact, wide = run(theirs, wide_call, widened, in_place, track=True)
    assert (got.dtype, got.shape, steps(got)) == (own.dtype, own.shape, steps(own))
    matches(got, exact, "result")
    if out:
        destination = place(torch.full_like(own, 3))
        assert run(partial(ours, out=destination), call, place)[0] is destination
        assert_identical(destination, got.detach().cpu())

    assert got.requires_grad == exact.requires_grad
    if got.requires_grad:
        # Where backward reads the result, it reads a rounded one. Give the oracle's the same.
        exact.data.copy_(got.detach().cpu())
        incoming = torch.randn(
            own.shape, dtype=own.dtype, generator=torch.Generator().manual_seed(0)
        )
        leaves, sources = ([t for t in group if t.requires_grad] for group in (given, wide))
        grads = torch.autograd.grad(got, leaves, place(incoming))
        expected = torch.autograd.grad(exact, sources, incoming.to(exact.dtype))
        for k, (grad, right) in enumerate(zip(grads, expected, strict=True)):
            if grad.is_complex() and ours in (kernels.sgn, kernels.sgn_):
                size = call[0][0].abs()  # Exclusion: complex gradient.
                size = torch.where(size.isfinite() & (size > 0), size, 1)
                grad, right = grad.cpu() * size, right * size
            matches(grad, right.clone(), f"gradient {k}")
    written = in_place and not given[0].requires_grad
    updates = ours is kernels.batch_norm and call[1].get("training")
    for after, before, theirs in zip(given, tensors(call), wide, strict=True):
        if updates and not after.requires_grad:
            assert_matches(after, theirs, "running statistics")
        elif not (written and after is given[0]):
            assert_identical(after, before)


def describe(call):
    def brief(t):
        return f"<{t.dtype} {tuple(t.shape)} strides {t.stride()}>"

    return tree_map_only(torch.Tensor, brief, call)


class Sweep:
    """Every input of one entry in one dtype."""

    entry: Entry
    dtype: torch.dtype

    @each_backend
    def test_inputs(self, backend):
        database()  # It must be the first to import PyTorch's testing tools.
        entry, calls = self.entry, inputs(self.entry, self.dtype, backend)
        assert calls
        with kernels.backend(backend):
            if backend == "metal" and self.dtype in DOUBLES:  # Exclusion: float64 on Metal.
                if kernels.device().type == "mps":
                    pytest.skip("an MPS tensor cannot hold float64")
                args, kwargs = calls[-1 if entry.family == "dropout" else 0]  # Its first has p = 0.
                # With a gap in it, so that `contiguous` has something to do.
                gapped = torch.stack([args[0]] * 2, -1)[..., 0]
                return assert_refused(
                    TypeError, entry.ours, ((gapped, *args[1:]), kwargs), "64-bit"
                )
            for call in calls:
                try:
                    compare(entry.ours, entry.theirs, call, backend, out=entry.out)
                    if entry.in_place:
                        compare(*entry.in_place, call, backend, in_place=True)
                except BaseException as error:
                    error.add_note(f"{entry.name} on {backend}: {describe(call)}")
                    raise


# A class for each pair, because `--dist loadscope` hands out whole classes to its workers.
for _entry in ENTRIES:
    for _dtype in _entry.dtypes:
        _name = f"Test_{_entry.name.removeprefix('nn.functional.')}_{str(_dtype)[6:]}"
        _name = _name.replace(".", "_")
        _sweep = type(_name, (Sweep,), {"entry": _entry, "dtype": _dtype})
        globals()[_name] = pytest.mark.family(_entry.family)(_sweep)
del _sweep


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.neg() + 1e-4,
        lambda x: x.neg().nan_to_num(),
        lambda x: x.neg().half(),
        lambda x: x.neg().contiguous(),
        lambda x: x.neg() + (x - x.detach()) * 1e-3,
        lambda x: (x.neg(), x.data.zero_())[0],
    ],
    ids=["value", "nan", "dtype", "strides", "gradient", "input"],
)
def test_the_comparison_notices_a_wrong(wrong):
    call = (torch.tensor([[-1.0, 2], [torch.nan, 3]]).t(),), {}
    compare(torch.neg, torch.neg, call, "neither")
    with pytest.raises(AssertionError):
        compare(wrong, torch.neg, call, "neither")


@pytest.mark.family(*FAMILIES)
@each_backend
def test_error_inputs(backend):
    entries = [entry for entry in ENTRIES if entry.info.error_inputs_func]
    assert len(entries) >= 7
    with kernels.backend(backend):
        for entry in entries:
            for error in entry.info.error_inputs("cpu"):
                sample = error.sample_input
                call = (sample.input, *sample.args), sample.kwargs
                if entry.name in ("clamp_min", "clamp_max") and torch.is_tensor(sample.input):
                    compare(entry.ours, entry.theirs, call, backend)  # Exclusion: scalar bound.
                else:
                    assert_refused(error.error_type, entry.ours, call, error.error_regex or None)


@each_entry
def test_every_dtype_of_pytorchs_is_swept_or_refused(entry):
    # Exclusion: attention's limits. test_gradcheck sees that it refuses float64.
    refused = set() if FAMILIES[entry.family].float64 else {torch.float64}
    for dtype in entry.info.supported_dtypes("cpu") - set(entry.dtypes) - refused:
        # Exclusions: complex32, complex inputs, integer products.
        assert dtype.is_complex or entry.family == "matmul"
        assert dtype == torch.complex32 or re.search("softmax|rms_norm|matmul|linear", entry.name)
        sample = next(iter(entry.info.sample_inputs("cpu", dtype)))
        # Meta tensors pass through the same checks, and exist in every dtype on every machine.
        gapped = torch.empty(*sample.input.shape, 2, dtype=dtype, device="meta")[..., 0]
        args = tree_map_only(torch.Tensor, lambda t: t.to("meta"), sample.args)
        with pytest.raises(NotImplementedError, match="dtype"):
            entry.ours(gapped, *args, **sample.kwargs)


@each_entry
def test_every_form_of_pytorchs_is_swept_or_refused(entry):
    # Exclusion: cumsum_.
    assert entry.in_place or entry.info.inplace_variant is None or entry.name == "cumsum"
    if entry.info.supports_out and not entry.out:  # Exclusion: out=.
        assert re.search("shrink|gelu|softmax|linear", entry.name)
        with pytest.raises(TypeError, match="out"):
            entry.ours(torch.ones(2), out=torch.ones(2))


@pytest.mark.family(*FAMILIES)
def test_every_op_that_has_an_entry_is_swept():
    def op(name):
        return name.removeprefix("nn.functional.").split(".")[0]

    wanted = {name for name in database() if op(name) in kernels.__all__}
    # The first is silu on complex tensors alone. Exclusion: complex inputs. The second has
    # batch_norm's own samples.
    variants = {"nn.functional.silu.complex", "nn.functional.batch_norm.without_cudnn"}
    assert wanted - {entry.name for entry in ENTRIES} == variants
    with pytest.raises(NotImplementedError, match="complex64"):
        kernels.silu(torch.ones(2, dtype=torch.complex64, device="meta"))


@pytest.mark.family("adamw")
@each_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_adamw_on_the_inputs_of_optimizer_info(backend, dtype):
    """OptimizerInfo is to optimizers what OpInfo is to ops. Its CUDA list is the longest."""
    from torch.testing._internal.common_optimizers import optim_db

    (info,) = [info for info in optim_db if info.optim_cls is torch.optim.AdamW]
    for sample in info.optim_inputs_func("cuda", dtype):
        start, grad = torch.linspace(0.5, 2, 12).view(2, 2, 3).to(dtype) / torch.tensor(64)
        with kernels.backend(backend):
            ours, theirs = start.to(kernels.device(), copy=True), start.double()
            ours.grad, theirs.grad = (64 * grad).to(ours), 64 * grad.double()
            kernels.AdamW([ours], **sample.kwargs).step()
        torch.optim.AdamW([theirs], **sample.kwargs | {"capturable": False}).step()
        torch.testing.assert_close(ours.cpu(), theirs.to(dtype))


def test_the_conventions_page_lists_the_same_exclusions():
    notebook = Path(__file__).parents[1] / "chapters/conventions.ipynb"
    cells = ["".join(cell["source"]) for cell in json.loads(notebook.read_bytes())["cells"]]
    (section,) = [cell for cell in cells if "| exclusion | reason |" in cell]
    text = re.sub(r"\[(.+?)\]\(.+?\)", r"\1", section).replace("`", "")
    rows = re.findall(r"^\| (.+?) \| (.+) \|$", text, re.M)
    assert dict(rows[1:]) == EXCLUSIONS
