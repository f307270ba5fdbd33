"""A stand-in for an Ascend host, inside one folder: device nodes, driver files and npu-smi."""

import json
from pathlib import Path

_RULE = "+===========================+===============+====================================================+"


def npu_smi(layout, chips, *, health=None, processes=None):
    """What `npu-smi info` prints on a 910b, a3 or 310p host, for chips by their nodes' numbers."""
    extra = {"910b": "", "a3": "Phy-ID", "310p": "Device"}[layout]
    lines = [
        "| npu-smi 24.1.rc2                 Version: 24.1.rc2                                             |",
        "| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|",
        f"| Chip  {extra:20}| Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |",
        _RULE,
    ]
    places = {}
    for chip in chips:
        card, slot, name = {
            "910b": (chip, 0, "910B3"),
            "a3": (chip // 2, chip % 2, "Ascend910"),
            "310p": (1 + chip // 2 * 3, chip % 2, "310P3"),
        }[layout]
        places[chip] = f"{card:<8}{slot:<18}"
        state = (health or {}).get(chip, "OK")
        lines += [
            f"| {card:<6}{name:<20}| {state:<14}| 96.1        38                0    / 0             |",
            f"| {slot:<6}{chip if extra else '':<20}| 0000:C{slot}:00.0  | 0      0    / 0   53401/ 65536 |",
            _RULE,
        ]
    lines += ["| NPU     Chip              | Process id    | Process name   | Process memory(MB) |", _RULE]
    for chip, place in places.items():
        if pid := (processes or {}).get(chip):
            lines += [f"| {place}| {pid:<14}|                | 600                |", _RULE]
        else:
            lines += [f"| No running processes found in NPU {place.split()[0]:<44}|", _RULE]
    return "\n".join(lines) + "\n"


class AscendHost:
    """Writes the project's `images/npu.yaml`, which extends the built-in profile with this folder's paths."""

    def __init__(self, root, chips=(0, 1, 2, 3), driver="24.1.rc2.2"):
        self.root = Path(root)
        self.chips = chips
        self.dev = self.root / "dev"
        self.dev.mkdir(parents=True)
        for name in ("davinci_manager", *(f"davinci{chip}" for chip in chips)):
            (self.dev / name).touch()
        self.version = self.root / "version.info"
        self.version.write_text(f"Version={driver}\nascendhal_version=7.35.19\nInnerversion=V100R001\n")
        self.status = self.root / "npu-smi.txt"
        self.report()
        host = {
            "node": f"{self.dev}/davinci{{chip}}",
            "nodes": [f"{self.dev}/davinci_manager"],
            "optional_nodes": [],
            "mounts": [str(self.version)],
            "driver": {"file": str(self.version), "pattern": r"^Version=(\S+)"},
            "status": ["cat", str(self.status)],
        }
        (self.root / "images").mkdir()
        (self.root / "images" / "npu.yaml").write_text(json.dumps({"extends": "npu", "host": host}))

    def report(self, **state):
        draft = self.status.with_suffix(".new")
        draft.write_text(npu_smi("910b", self.chips, **state))
        draft.replace(self.status)

    @property
    def device(self):
        return self.device_with()

    def device_with(self, **axes):
        from nightrig.config.project import Project
        from nightrig.templates import device_for

        profile = Project(self.root).device("npu")
        return device_for(profile, {"device": "npu"} | profile.axes | axes)
