"""Opens whichever kind of recording a path names."""

from pathlib import Path

from nightrig.parity.exits import UsageError
from nightrig.parity.recording import calls, msprobe, native
from nightrig.parity.recording.calls import Recording


def read_recording(path: Path) -> Recording:
    recording = read_either(path)
    if len(recording.calls) > calls.MAX_CALLS:
        raise UsageError(f"{path} has more than {calls.MAX_CALLS:,} calls; record fewer steps")
    return recording


def read_either(path: Path) -> Recording:
    if path.is_file():
        return native.read(path.parent) if path.name == native.HEADER else msprobe.read(path)
    if not path.is_dir():
        raise UsageError(f"{path} does not exist")
    if (path / native.HEADER).exists():
        return native.read(path)
    # msprobe writes <dump_path>/step<N>/<rank>/dump.json.
    dumps = sorted(dump for depth in range(3) for dump in path.glob("*/" * depth + "dump.json"))
    if len(dumps) == 1:
        return msprobe.read(dumps[0])
    if dumps:
        raise UsageError(f"{path} holds {len(dumps)} dumps; name one, such as {dumps[0]}")
    raise UsageError(f"{path} holds neither {native.HEADER} nor msprobe's dump.json")
