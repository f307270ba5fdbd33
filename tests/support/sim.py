"""Lets a subprocess load the simulated accelerator from the checkout, without installing it."""

import os
import tomllib
from pathlib import Path

BACKEND = Path(__file__).parents[2] / "backends" / "sim"


def sim_environment(tmp):
    """Variables to add to a subprocess's own, under which `import torch` brings the device `sim`."""
    project = tomllib.loads((BACKEND / "pyproject.toml").read_text())["project"]
    site = Path(tmp) / "sim-site"
    info = site / f"nightrig_sim-{project['version']}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    points = "".join(f"{name} = {to}\n" for name, to in project["entry-points"]["torch.backends"].items())
    (info / "entry_points.txt").write_text(f"[torch.backends]\n{points}")
    path = [str(site), str(BACKEND / "src"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path)), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
