"""Reads the folder that `parity record` writes. docs/recording.md describes the format."""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from nightrig.parity.exits import UsageError
from nightrig.parity.recording import calls
from nightrig.parity.recording.calls import Call, Malformed, Named, Recording, Tensor, expect, numbers, sizes

FORMAT = 1
HEADER = "recording.json"


def create(folder: Path, *, tensors: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / HEADER).write_text(json.dumps({"format": FORMAT}) + "\n", encoding="utf-8")
    if tensors:
        (folder / "tensors").mkdir()
        (folder / "tensors" / "used").write_text("0", encoding="ascii")


def read(folder: Path) -> Recording:
    folder = folder.resolve()
    files = sorted(folder.glob("calls-*.jsonl"))
    check_files([folder / HEADER, *files])
    check_format(folder / HEADER)
    digest, truncated = hashlib.sha256(), False
    distinct: dict[str, Call] = {}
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
            except (ValueError, RecursionError, Malformed) as error:
                torn = number == len(lines) and isinstance(error, ValueError)
                if not torn:
                    raise UsageError(f"{path}:{number}: {error}") from None
    return Recording(numbered(list(distinct.values())), digest.hexdigest(), truncated)


def check_files(files: list[Path]) -> None:
    for path in files:
        if path.is_symlink() or not path.is_file():
            raise UsageError(f"{path} is not a regular file; copy the recording without links")
    if sum(path.stat().st_size for path in files) > calls.MAX_BYTES:
        raise UsageError(
            f"{files[0].parent}: the calls exceed {calls.MAX_BYTES >> 20} MiB; record fewer steps"
        )


def check_format(header: Path) -> None:
    try:
        found = expect(json.loads(header.read_bytes()), dict, "the header").get("format")
    except (ValueError, RecursionError, Malformed) as error:
        raise UsageError(f"{header}: {error}") from None
    if found != FORMAT:
        raise UsageError(f"{header}: format {found!r} is not {FORMAT}; use the nightrig that recorded it")


def parse_call(entry: dict[str, Any], tensors: Path) -> Call:
    kwargs = expect(entry.get("kwargs"), dict, "kwargs")
    return Call(
        name="",
        op=expect(entry.get("op"), str, "op"),
        args=tuple(parse(expect(entry.get("args"), list, "args"), tensors)),
        kwargs={name: parse(value, tensors) for name, value in kwargs.items()},
        phase=expect(entry.get("phase", "forward"), str, "phase"),
        where=expect(entry.get("where", ""), str, "where"),
    )


def parse(value: Any, tensors: Path, depth: int = 0) -> Any:
    calls.check_nesting(depth)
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
                    return Named(kind, expect(value[kind], str, kind))
            raise Malformed(f"unknown kind of argument {list(value)[:3]}")
    return value


def parse_tensor(entry: dict[str, Any], tensors: Path) -> Tensor:
    tensor = Tensor(
        dtype=expect(entry.get("dtype"), str, "dtype"),
        device=expect(entry.get("device"), str, "device"),
        shape=sizes(entry.get("shape"), "shape"),
        strides=sizes(entry.get("strides"), "strides"),
        offset=sizes([entry.get("offset", 0)], "offset")[0],
    )
    if len(tensor.shape) != len(entry["strides"]):
        raise Malformed("shape and strides differ in length")
    if "values" in entry:
        return replace(tensor, values=numbers(entry["values"], "values"))
    if "file" in entry:
        return replace(tensor, file=calls.file_in(tensors, entry["file"]))
    quantiles, extremes = (
        numbers(entry.get("quantiles"), "quantiles"),
        numbers(entry.get("extremes"), "extremes"),
    )
    if len(quantiles) < 2 or len(extremes) != 2:
        raise Malformed("statistics need two or more quantiles and two extremes")
    return replace(tensor, quantiles=quantiles, extremes=extremes, ascending=entry.get("ascending") is True)


def identity(call: Call) -> str:
    """Equal for the same call in two processes, whatever its tensors held."""

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return (value.dtype, value.device, value.shape, value.strides)
        return [outline(item) for item in value] if isinstance(value, list | tuple) else value

    return repr((call.op, outline(call.args), outline(list(call.kwargs.items()))))


def numbered(found: list[Call]) -> tuple[Call, ...]:
    seen: Counter[str] = Counter()
    named = []
    for call in found:
        named.append(replace(call, name=f"{call.op}.{seen[call.op]}"))
        seen[call.op] += 1
    return tuple(named)
