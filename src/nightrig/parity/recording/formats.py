"""Opens a recording of either format, and reads nightrig's own.

That is a folder. Its `recording.json` holds `{"format": 1}`. Each process appends to its own
`calls-TIME-PID.jsonl`, and a last line that was cut short is ignored. Each line is one call:

    {"op": "aten.gelu.default", "phase": "forward", "where": "model.py:12", "kwargs": {"approximate": "tanh"},
     "args": [{"tensor": {"dtype": "float32", "device": "npu", "shape": [2], "strides": [1], "offset": 0,
                          "values": [0.5, -1.0]}}]}

Numbers may be `NaN`, `Infinity` or `-Infinity`. A tensor has one of these:

- `values`;
- `file`, a name in `tensors/` that holds its elements as raw bytes in row-major order;
- `quantiles`, `extremes` and optionally `ascending`.

Dimensions of stride 0 are stored once. The other tagged arguments are `dtype`, `layout`, `memory_format`,
`device`, `complex`, and `opaque` for what was not kept. `recorded_calls.py` has the limits of size.
"""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from nightrig.parity.exits import UsageError
from nightrig.parity.recording import msprobe, recorded_calls
from nightrig.parity.recording.recorded_calls import (
    MalformedRecording,
    NamedValue,
    RecordedCall,
    RecordedTensor,
    Recording,
    expect,
    numbers,
    sizes,
)


def read_recording(path: Path) -> Recording:
    """Reads the recording at `path`: a folder from `parity record`, or a dump from msprobe."""
    recording = _read_any_format(path)
    if len(recording.calls) > recorded_calls.MAX_CALLS:
        raise UsageError(f"{path} has more than {recorded_calls.MAX_CALLS:,} calls; record fewer steps")
    return recording


def _read_any_format(path: Path) -> Recording:
    if path.is_file():
        return read_folder(path.parent) if path.name == HEADER else msprobe.read(path)
    if not path.is_dir():
        raise UsageError(f"{path} does not exist")
    if (path / HEADER).exists():
        return read_folder(path)
    # msprobe writes <dump_path>/step<N>/<rank>/dump.json.
    dumps = sorted(dump for depth in range(3) for dump in path.glob("*/" * depth + "dump.json"))
    if len(dumps) == 1:
        return msprobe.read(dumps[0])
    if dumps:
        raise UsageError(f"{path} holds {len(dumps)} dumps; name one, such as {dumps[0]}")
    raise UsageError(f"{path} holds neither {HEADER} nor msprobe's dump.json")


FORMAT = 1
HEADER = "recording.json"


def create_folder(folder: Path, *, tensors: bool) -> None:
    """Creates an empty recording. With `tensors`, it can also hold tensor files."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / HEADER).write_text(json.dumps({"format": FORMAT}) + "\n", encoding="utf-8")
    if tensors:
        (folder / "tensors").mkdir()
        (folder / "tensors" / "used").write_text("0", encoding="ascii")


def read_folder(folder: Path) -> Recording:
    """Reads the distinct calls of every process. A last line that a crash cut short is ignored."""
    folder = folder.resolve()
    files = sorted(folder.glob("calls-*.jsonl"))
    check_files([folder / HEADER, *files])
    check_format(folder / HEADER)
    digest, truncated = hashlib.sha256(), False
    distinct: dict[str, RecordedCall] = {}
    for path in files:
        data = path.read_bytes()
        digest.update(data)
        lines = data.split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                entry = expect(json.loads(line), dict, "the line's object") if line.strip() else None
                if entry is not None and "truncated" in entry:
                    truncated = True
                elif entry is not None:
                    call = parse_call(entry, folder / "tensors")
                    distinct.setdefault(identity(call), call)
            except (ValueError, RecursionError, MalformedRecording) as error:
                incomplete = number == len(lines) and isinstance(error, ValueError)
                if not incomplete:
                    raise UsageError(f"{path}:{number}: {error}") from None
    return Recording(numbered(list(distinct.values())), digest.hexdigest(), truncated)


def check_files(files: list[Path]) -> None:
    for path in files:
        if path.is_symlink() or not path.is_file():
            raise UsageError(f"{path} is not a regular file; copy the recording without links")
    if sum(path.stat().st_size for path in files) > recorded_calls.MAX_BYTES:
        raise UsageError(
            f"{files[0].parent}: the calls exceed {recorded_calls.MAX_BYTES >> 20} MiB; record fewer steps"
        )


def check_format(header: Path) -> None:
    try:
        found = expect(json.loads(header.read_bytes()), dict, "the header").get("format")
    except (ValueError, RecursionError, MalformedRecording) as error:
        raise UsageError(f"{header}: {error}") from None
    if found != FORMAT:
        raise UsageError(f"{header}: format {found!r} is not {FORMAT}; use the nightrig that recorded it")


def parse_call(entry: dict[str, Any], tensors: Path) -> RecordedCall:
    kwargs = expect(entry.get("kwargs"), dict, "kwargs")
    return RecordedCall(
        name="",
        op=expect(entry.get("op"), str, "op"),
        args=tuple(parse(expect(entry.get("args"), list, "args"), tensors)),
        kwargs={name: parse(value, tensors) for name, value in kwargs.items()},
        phase=expect(entry.get("phase", "forward"), str, "phase"),
        where=expect(entry.get("where", ""), str, "where"),
    )


def parse(value: Any, tensors: Path, depth: int = 0) -> Any:
    recorded_calls.check_nesting(depth)
    match value:
        case list():
            return [parse(item, tensors, depth + 1) for item in value]
        case {"tensor": dict(entry)}:
            return parse_tensor(entry, tensors)
        case {"complex": [float(real), float(imaginary)]}:
            return complex(real, imaginary)
        case dict():
            for kind in ("dtype", "layout", "memory_format", "device", "opaque"):
                if kind in value:
                    return NamedValue(kind, expect(value[kind], str, kind))
            raise MalformedRecording(f"unknown kind of argument {list(value)[:3]}")
    return value


def parse_tensor(entry: dict[str, Any], tensors: Path) -> RecordedTensor:
    tensor = RecordedTensor(
        dtype=expect(entry.get("dtype"), str, "dtype"),
        device=expect(entry.get("device"), str, "device"),
        shape=sizes(entry.get("shape"), "shape"),
        strides=sizes(entry.get("strides"), "strides"),
        offset=sizes([entry.get("offset", 0)], "offset")[0],
    )
    if len(tensor.shape) != len(entry["strides"]):
        raise MalformedRecording("shape and strides differ in length")
    if "values" in entry:
        return replace(tensor, values=numbers(entry["values"], "values"))
    if "file" in entry:
        return replace(tensor, file=recorded_calls.file_in(tensors, entry["file"]))
    quantiles = numbers(entry.get("quantiles"), "quantiles")
    extremes = numbers(entry.get("extremes"), "extremes")
    if len(quantiles) < 2 or len(extremes) != 2:
        raise MalformedRecording("statistics need two or more quantiles and two extremes")
    return replace(tensor, quantiles=quantiles, extremes=extremes, ascending=entry.get("ascending") is True)


def identity(call: RecordedCall) -> str:
    """Returns a key that is equal for the same call in two processes, whatever values its tensors held."""

    def outline(value: Any) -> Any:
        if isinstance(value, RecordedTensor):
            return (value.dtype, value.device, value.shape, value.strides)
        return [outline(item) for item in value] if isinstance(value, list | tuple) else value

    return repr((call.op, outline(call.args), outline(list(call.kwargs.items()))))


def numbered(found: list[RecordedCall]) -> tuple[RecordedCall, ...]:
    """Names each call after its operator and its position among that operator's calls."""
    seen: Counter[str] = Counter()
    named = []
    for call in found:
        named.append(replace(call, name=f"{call.op}.{seen[call.op]}"))
        seen[call.op] += 1
    return tuple(named)
