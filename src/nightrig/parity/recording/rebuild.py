"""Turns a recorded call into a `Call` that can be checked, with tensors made again on the CPU."""

import math
import re
import warnings
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nightrig.parity.calls import Call, OnCpu
from nightrig.parity.recording.allowlist import resolve
from nightrig.parity.recording.recorded_calls import (
    MAX_ELEMENTS,
    NamedValue,
    RecordedCall,
    RecordedTensor,
    Unreplayable,
)

_SAVES_STATE = re.compile(
    r"_embedding_bag(_forward_only)?|_ctc_loss|(nll_loss(2d)?|multilabel_margin_loss)_forward"
)
"""Operators whose first output is the result. The others are the device's own state for the backward pass."""


def rebuild(recorded: RecordedCall, *, mixed: bool) -> Call:
    """Returns the call with real arguments, which have the same values each time.

    With `mixed`, the arguments that the program had on the CPU stay there.
    """
    resolve(recorded.op)
    for leaf in recorded.leaves():
        if isinstance(leaf, NamedValue) and leaf.kind == "opaque":
            raise Unreplayable(f"an argument was not recorded: {leaf.name}")
    call = portable(recorded)
    if sum(max(tensor.span, math.prod(tensor.shape)) for tensor in call.tensors()) > MAX_ELEMENTS:
        raise Unreplayable(f"its tensors have more than {MAX_ELEMENTS:,} elements")
    if not all(name.isidentifier() for name in call.kwargs):
        raise Unreplayable("a keyword argument's name is not a valid identifier")
    generator = torch.Generator().manual_seed(zlib.crc32(ascii(call.name).encode()))

    def make(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [make(item) for item in value]
        if isinstance(value, RecordedTensor):
            tensor = build(value, generator)
            return OnCpu(tensor) if mixed and value.device == "cpu" else tensor
        return _constant(value, mixed) if isinstance(value, NamedValue) else value

    args = make(call.args)
    if call.op in ("Tensor.__getitem__", "Tensor.__setitem__") and isinstance(args[1], list):
        args[1] = tuple(args[1])  # A dump writes `x[a, b]` and `x[[a, b]]` alike, and the first is usual.
    _make_indices_unique(call, args, generator)
    return Call(
        name=call.op,
        function=_function(call),
        args=args,
        kwargs={name: make(value) for name, value in call.kwargs.items()},
        upstream=[build(each, generator) for each in call.upstream] or None,
    )


def _constant(value: NamedValue, mixed: bool) -> Any:
    if value.kind != "device":
        return named(value.kind, value.name)
    return OnCpu(torch.device("cpu")) if mixed and value.name == "cpu" else torch.device("cpu")


def _function(call: RecordedCall) -> Callable[..., Any]:
    """Returns the function to run for a call. It drops the outputs that are not defined."""
    function = resolve(call.op)
    is_aten = call.op.startswith("aten.")
    if call.upstream and not is_aten:
        # The call may work in place, which autograd forbids on a leaf.
        return lambda *args, **kwargs: function(*map(_not_leaf, args[:1]), *args[1:], **kwargs)
    if is_aten and (defined := _defined_outputs(call)):
        return lambda *args, **kwargs: [
            output if wanted else None
            for output, wanted in zip(function(*args, **kwargs), defined, strict=False)
        ]
    return function


def _not_leaf(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _defined_outputs(call: RecordedCall) -> Any:
    """Returns a flag for each output that must match, or None if all must.

    A device may return anything for a gradient that was not requested, and for the state that it saves.
    """
    if _SAVES_STATE.fullmatch(call.op.split(".")[1]):
        return [True]
    return by_name(call).get("output_mask")


def _make_indices_unique(call: RecordedCall, args: list[Any], generator: torch.Generator) -> None:
    """Redraws the indices of a scatter so that none repeats, since the order of two writes is undefined."""

    def drawn(position: int) -> list[torch.Tensor]:
        specs, made = call.args[position], args[position]
        pairs = zip(specs, made, strict=True) if isinstance(specs, list) else [(specs, made)]
        indices = [(spec, getattr(each, "value", each)) for spec, each in pairs if spec is not None]
        usable = all(
            spec.quantiles and "int" in spec.dtype and 0 not in (spec.strides or ()) for spec, _ in indices
        )
        return [each for _, each in indices] if usable else []

    def distinct(rows: tuple[int, ...], among: int, count: int) -> torch.Tensor:
        return torch.rand(*rows, among, generator=generator).argsort()[..., :count]

    packet = call.op.split(".")[1].strip("_")
    if packet in ("scatter", "index_copy") and len(args) > 2 and "reduce" not in call.kwargs:
        for index in drawn(2):
            along = index.movedim(args[1], -1) if packet == "scatter" and index.dim() else index.view(-1)
            size = call.args[0].shape[args[1]]
            if along.shape[-1] <= size:
                along.copy_(distinct(along.shape[:-1], size, along.shape[-1]))
    elif packet in ("index_put", "index_put_impl") and not any(args[3:4]) and (indices := drawn(1)):
        sizes = [
            size for size, spec in zip(call.args[0].shape, call.args[1], strict=False) if spec is not None
        ]
        same_shape = all(index.shape == indices[0].shape for index in indices)
        if same_shape and indices[0].numel() <= math.prod(sizes):
            places = distinct((), math.prod(sizes), indices[0].numel())
            for index, coordinate in zip(indices, torch.unravel_index(places, sizes), strict=True):
                index.copy_(coordinate.view(index.shape))


Arguments = dict[str, Any]

_VENDOR_ONLY = re.compile(
    r"_?(mkldnn|cudnn|miopen|thnn_fused)_.*|_embedding_bag_.*backward|_ctc_loss_backward"
    r"|_(flash|efficient)_attention_.*"
)
_DIFFERENTIATED = ("input", "self", "other", "weight", "bias", "query", "key", "value")


def portable(call: RecordedCall) -> RecordedCall:
    """Rewrites a call that is valid only on the device that recorded it.

    Each device saves its own state for a backward pass (statistics, pooling indices, a workspace), and picks
    its own attention kernel. Such a call becomes the public operator above it, and its backward call becomes
    that operator's gradient. Each device then computes its own saved state.
    """
    if not call.op.startswith("aten."):
        return call
    packet = call.op.split(".")[1]
    forward = packet.removesuffix("_backward")
    for pattern, rewrite in _REWRITES.items():
        if re.fullmatch(pattern, packet) and not call.op.endswith(("out", "grad_input")):
            given = by_name(call)
            try:
                public, extra = rewrite(forward, given)
            except (KeyError, AttributeError, IndexError) as error:
                raise Unreplayable(f"the arguments do not fit {call.op}: {error!r}") from None
            return _as_public(call, public, given | extra, backward=packet != forward)
    if _VENDOR_ONLY.fullmatch(packet):
        raise Unreplayable("it belongs to one vendor's library, or reads state that only its device can make")
    return _blocking(call)


def _blocking(call: RecordedCall) -> RecordedCall:
    """Makes a non-blocking copy block. The program waited for it later, but a replay reads it at once."""
    if not by_name(call).get("non_blocking"):
        return call
    given = by_name(call) | {"non_blocking": False}
    args = tuple(given[name] for name in _parameters(call.op)[: len(call.args)])
    return replace(call, args=args, kwargs={name: given[name] for name in call.kwargs})


def by_name(call: RecordedCall) -> Arguments:
    """Returns the arguments of an aten call by their names in the operator's schema."""
    return dict(zip(_parameters(call.op), call.args, strict=False)) | call.kwargs


def _parameters(op: str) -> list[str]:
    return [argument.name for argument in resolve(op)._schema.arguments]  # type: ignore[attr-defined]


def _as_public(call: RecordedCall, public: str, given: Arguments, *, backward: bool) -> RecordedCall:
    """Returns a call of the operator `public`, with those of the `given` arguments that it takes."""
    kwargs = {name: given[name] for name in _parameters(public) if name in given}
    upstream = [
        given[name] for name in given if name.startswith("grad") and isinstance(given[name], RecordedTensor)
    ]
    for name in _DIFFERENTIATED:
        is_class_weight = name == "weight" and "nll_loss" in public
        if backward and isinstance(kwargs.get(name), RecordedTensor) and not is_class_weight:
            kwargs[name] = replace(kwargs[name], requires_grad=True)
    first = kwargs.pop(_parameters(public)[0], None)  # A keyword cannot be called `self`.
    return replace(call, op=public, args=(first,), kwargs=kwargs, upstream=tuple(upstream[:1]))


def _attention(forward: str, given: Arguments) -> tuple[str, Arguments]:
    grouped = given["query"].shape[-3] != given["key"].shape[-3]
    mask = given.get("attn_mask") or given.get("attn_bias")
    return "aten.scaled_dot_product_attention.default", {"attn_mask": mask, "enable_gqa": grouped}


def _batch_norm(forward: str, given: Arguments) -> tuple[str, Arguments]:
    return "aten.batch_norm.default", {
        "bias": given.get("bias", given["weight"]),
        "training": given.get("training", given.get("train", True)),
        "momentum": given.get("momentum", given.get("exponential_average_factor", 0.1)),
        "eps": given.get("eps", given.get("epsilon")),
        "cudnn_enabled": True,
    }


def _group_norm(forward: str, given: Arguments) -> tuple[str, Arguments]:
    return "aten.group_norm.default", {
        "num_groups": given["group"],
        "bias": given.get("bias", given["weight"]),
    }


def _adaptive_pool(forward: str, given: Arguments) -> tuple[str, Arguments]:
    return f"aten.{forward}.default", {"output_size": list(given["grad_output"].shape[-int(forward[-2]) :])}


_REWRITES: dict[str, Callable[[str, Arguments], tuple[str, Arguments]]] = {
    r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*": _attention,
    r"(native|cudnn|miopen)_batch_norm(_backward)?": _batch_norm,
    r"native_group_norm(_backward)?": _group_norm,
    r"native_layer_norm(_backward)?": lambda *_: ("aten.layer_norm.default", {}),
    r"(nll_loss(2d)?|multilabel_margin_loss)_backward": lambda forward, _: (f"aten.{forward}.default", {}),
    r"matmul_backward": lambda *_: ("aten.matmul.default", {}),
    r"linear_backward": lambda _, given: ("aten.linear.default", {"input": given["self"]}),
    r"log_sigmoid_(for|back)ward": lambda *_: ("aten.log_sigmoid.default", {}),
    r"max_pool[23]d_with_indices_backward": lambda forward, _: (f"aten.{forward}.default", {}),
    r"adaptive_max_pool[23]d_backward": _adaptive_pool,
}


ALIGNMENT = 256
"""A storage offset is kept modulo this number, because only a tensor's alignment matters to a kernel."""

PERIOD = 1_048_573
"""Drawn values repeat after this many, which saves time. It is prime, so that no two rows are equal."""


def named(kind: str, name: str) -> Any:
    """Returns torch's dtype, layout or memory format of that name."""
    found = vars(torch).get(name)
    if type(found) is not getattr(torch, kind):
        raise Unreplayable(f"this torch has no {kind} {name!r}")
    return found


def build(spec: RecordedTensor, generator: torch.Generator) -> torch.Tensor:
    """Makes a tensor with the recorded layout, from its values, its file or its statistics."""
    dtype = named("dtype", spec.dtype)
    if spec.strides is None:
        return contents(spec, list(spec.shape), dtype, generator).requires_grad_(spec.requires_grad)
    sizes = [size if stride else min(size, 1) for size, stride in zip(spec.shape, spec.strides, strict=True)]
    offset = spec.offset % ALIGNMENT
    storage = torch.zeros(offset + spec.span, dtype=dtype)
    storage.as_strided(sizes, spec.strides, offset).copy_(contents(spec, sizes, dtype, generator))
    return storage.as_strided(spec.shape, spec.strides, offset).detach().requires_grad_(spec.requires_grad)


def contents(
    spec: RecordedTensor, sizes: list[int], dtype: torch.dtype, generator: torch.Generator
) -> torch.Tensor:
    if spec.file is not None:
        return (load_saved if spec.file.suffix == ".pt" else load_raw)(spec.file, sizes, dtype)
    count = math.prod(sizes) * (2 if dtype.is_complex else 1)
    if spec.values is not None:
        flat = torch.tensor(spec.values, dtype=dtype.to_real())
    else:
        flat = draw(spec, count, dtype.to_real(), generator)
    return (flat.view(dtype) if count else flat.to(dtype)).reshape(sizes)


def load_raw(path: Path, sizes: list[int], dtype: torch.dtype) -> torch.Tensor:
    if path.stat().st_size != math.prod(sizes) * dtype.itemsize:
        raise Unreplayable(f"the file {path.name} does not have the size of its tensor")
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).reshape(sizes)


def load_saved(path: Path, sizes: list[int], dtype: torch.dtype) -> torch.Tensor:
    if torch.__version__ < "2.6":  # torch.__version__ compares as a version, not as text.
        raise Unreplayable("before torch 2.6, loading a .pt file can run code from it")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensor = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch's message is hidden, because it advises loading the file unsafely.
        raise Unreplayable(f"the file {path.name} holds something other than a plain tensor") from None
    if not isinstance(tensor, torch.Tensor) or (list(tensor.shape), tensor.dtype) != (sizes, dtype):
        raise Unreplayable(f"the file {path.name} does not hold the tensor that the dump describes")
    return tensor.detach()


def draw(spec: RecordedTensor, count: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Draws values between the recorded quantiles, so indices, probabilities and variances stay in range."""
    floating = dtype.is_floating_point
    quantiles = torch.tensor(spec.quantiles, dtype=torch.float64 if floating else torch.int64)
    between = _floats_between if floating else _integers_between
    places = torch.rand(min(count, PERIOD), dtype=torch.float64, generator=generator) * (len(quantiles) - 1)
    bins = places.long()
    values = between(quantiles[:-1][bins], quantiles[1:][bins], places - bins).to(dtype)
    if count > PERIOD:
        values = values.repeat(math.ceil(count / PERIOD))[:count].clone()
    if count:
        values[0], values[-1] = torch.tensor(spec.extremes, dtype=quantiles.dtype)
    return values.to(quantiles.dtype).sort().values.to(dtype) if spec.ascending else values


def _floats_between(low: torch.Tensor, high: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """Interpolates between quantiles. If one of the two is infinite or NaN, the other is taken."""
    values = torch.lerp(low, high, share)
    return values.where(values.isfinite(), low.where(low.isfinite(), high))


def _integers_between(low: torch.Tensor, high: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """Interpolates between quantiles, but makes no new negative number, as those may be markers."""
    width = high - low.clamp(min=0)
    inside = low + (share * (width.double() + 1)).long().clamp(min=0).minimum(width)
    return inside.where(low >= 0, low.where(share < 0.5, high))
