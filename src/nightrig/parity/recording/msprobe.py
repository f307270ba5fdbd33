"""Reads the dump.json that msprobe writes for PyTorch, in its statistics and tensor modes."""

import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

from nightrig.parity.exits import UsageError
from nightrig.parity.recording import recorded_calls
from nightrig.parity.recording.recorded_calls import (
    MalformedRecording,
    NamedValue,
    Number,
    RecordedCall,
    RecordedTensor,
    Recording,
    expect,
    sizes,
)

NORMAL = [NormalDist().inv_cdf((step + 0.5) / 33) for step in range(33)]
UNKNOWN = NamedValue("opaque", "object that msprobe did not keep")


def read(path: Path) -> Recording:
    if path.stat().st_size > recorded_calls.MAX_BYTES:
        raise UsageError(f"{path} exceeds {recorded_calls.MAX_BYTES >> 20} MiB; dump fewer steps")
    data = path.read_bytes()
    try:
        dump = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a recording's folder or msprobe's dump.json: {error}") from None
    if not isinstance(dump, dict) or not isinstance(dump.get("data"), dict):
        raise UsageError(f"{path} is not msprobe's dump.json: it has no `data` object")
    if dump.get("framework", "pytorch") != "pytorch":
        raise UsageError(f"{path} was dumped from {dump['framework']!r}; only PyTorch dumps can be replayed")
    # `dump_data_dir` is a path on the machine that made the dump.
    tensors = path.parent.resolve() / "dump_tensor_data"
    found = []
    for key in dump["data"]:
        try:
            if key.endswith(".forward") and not key.startswith("Module."):
                found += parse_calls(key.removesuffix(".forward"), dump["data"], tensors)
        except (MalformedRecording, OverflowError) as error:
            raise UsageError(f"{path}: {key}: {error}") from None
    if not found and dump["data"]:
        raise UsageError(f"{path} holds no API calls; dump with level L1 or mix")
    return Recording(tuple(found), hashlib.sha256(data).hexdigest())


def parse_calls(name: str, data: dict[str, Any], tensors: Path) -> list[RecordedCall]:
    """Returns the forward call and, if the dump has its gradients, a second call for the backward pass."""
    forward = expect(data[f"{name}.forward"], dict, "the entry")
    backward = expect(data.get(f"{name}.backward", {}), dict, "its backward entry")
    op = name.rpartition(".")[0]
    args = parse(expect(forward.get("input_args", []), list, "input_args"), tensors)
    # msprobe dumps a positional dtype as {}, so take it from the output.
    match forward.get("output"):
        case [{"type": "torch.Tensor", "dtype": str(dtype)}]:
            args = [
                NamedValue("dtype", dtype.removeprefix("torch.")) if arg == UNKNOWN else arg for arg in args
            ]
    kwargs = expect(forward.get("input_kwargs", {}), dict, "input_kwargs")
    upstream = parse(expect(backward.get("input", []), list, "backward input"), tensors)
    call = RecordedCall(name, op, tuple(args), {key: parse(value, tensors) for key, value in kwargs.items()})
    gradients = tuple(leaf for leaf in recorded_calls.leaves(upstream) if isinstance(leaf, RecordedTensor))
    return [call, replace(call, phase="backward", upstream=gradients)] if gradients else [call]


def parse(value: Any, tensors: Path, depth: int = 0) -> Any:
    recorded_calls.check_nesting(depth)
    match value:
        case None:
            return None
        case list():
            return [parse(item, tensors, depth + 1) for item in value]
        case {"type": "torch.Tensor" | "torch.nn.parameter.Parameter"}:
            return parse_tensor(value, tensors)
        case {"type": "slice", "value": [_, _, _] as bounds}:
            return slice(*(expect(bound, int | None, "a slice's bound") for bound in bounds))
        case {"type": "ellipsis"}:
            return ...
        case {"type": "torch.Size", "value": shape}:
            return list(sizes(shape, "a size"))
        case {"type": "torch.dtype", "value": str(name)}:
            return NamedValue("dtype", name.removeprefix("torch."))
        case {"type": "torch.memory_format", "format": str(name)}:
            return NamedValue("memory_format", name.removeprefix("torch."))
        case {"type": "torch.device", "value": str(name)}:
            return NamedValue("device", name.partition(":")[0])
        case {"type": str(), "value": int() | float() | str() as plain}:
            return plain
    return UNKNOWN


def parse_tensor(entry: dict[str, Any], tensors: Path) -> RecordedTensor:
    tensor = RecordedTensor(
        dtype=expect(entry.get("dtype"), str, "dtype").removeprefix("torch."),
        shape=sizes(entry.get("shape"), "shape"),
        requires_grad=entry.get("requires_grad") is True,
    )
    if "data_name" in entry:
        return replace(tensor, file=recorded_calls.file_in(tensors, entry["data_name"]))
    low, high = (expect(entry.get(key), Number | None, key) for key in ("Min", "Max"))
    if low is None or high is None:  # Empty and complex tensors have no bounds.
        low, high = 0, 1
    if "float" in tensor.dtype or "complex" in tensor.dtype:
        quantiles = float_quantiles(entry, low, high, math.prod(tensor.shape))
    else:
        quantiles = integer_quantiles(low, high)
    return replace(tensor, quantiles=tuple(quantiles), extremes=(low, high))


def integer_quantiles(low: Number, high: Number) -> list[Number]:
    """Returns quantiles between the bounds, but none between a negative minimum and 0.

    A negative minimum may be a marker such as `ignore_index`.
    """
    if low < 0 <= high:
        return [low, *(round(high * step / 7) for step in range(8))]
    return [low, high]


def float_quantiles(entry: dict[str, Any], low: Number, high: Number, count: int) -> list[Number]:
    """Returns quantiles of a normal distribution with the dumped mean and norm, cut off at the bounds.

    If the dump has no usable mean and norm, the distribution is uniform.
    """
    if not (math.isfinite(low) and math.isfinite(high)):
        return masked_quantiles(entry, low, high)
    mean, norm = entry.get("Mean"), entry.get("Norm")
    if isinstance(mean, Number) and isinstance(norm, Number) and count:
        variance = norm * norm / count - mean * mean
        if 0 < variance < math.inf:
            return [min(max(mean + math.sqrt(variance) * z, low), high) for z in NORMAL]
    return [low, high]


def masked_quantiles(entry: dict[str, Any], low: Number, high: Number) -> list[Number]:
    """Returns mostly finite quantiles for a tensor with an infinite or NaN bound, such as a mask.

    Most dumps have no finite bound for such a tensor, so one is made up.
    """
    if low == high:
        return [low, high]
    bounds = (low, high, entry.get("Min_except_inf_nan"), entry.get("Max_except_inf_nan"))
    finite = [bound for bound in bounds if isinstance(bound, Number) and math.isfinite(bound)] or [0.0]
    first, last = min(finite), max(finite)
    if first == last:
        first -= 0 if math.isfinite(low) else 1 + abs(first)
        last += 0 if math.isfinite(high) else 1 + abs(last)
    masked = [low, low] if low == -math.inf else []
    return [*masked, *(first + (last - first) * step / 7 for step in range(8))]
