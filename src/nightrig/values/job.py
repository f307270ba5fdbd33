"""Defines the matrix, and the jobs that it expands to."""

from pathlib import Path
from typing import Annotated

from nightrig.values.base import Value, doc
from nightrig.values.device import Device
from nightrig.values.suite import Suite

Axes = dict[str, str]

ARCH_OF_ALIAS = {"amd64": "x86_64", "arm64": "aarch64"}
"""The value of the `arch` axis for each name that images and Kubernetes use."""

BY_METADATA = "for this torch"
"""As a job's `backend_version`, it stands for the newest release whose own metadata pins the job's torch."""


class Indexes(Value, frozen=True):
    nightly: Annotated[str, doc("PyTorch's nightlies.")] = (
        "https://download.pytorch.org/whl/nightly/{{ variant }}"
    )
    release: Annotated[str, doc("PyTorch's releases.")] = "https://download.pytorch.org/whl/{{ variant }}"
    default: Annotated[str, doc("Everything else. Unset, it is pip's own index.")] = ""


class Matrix(Value, frozen=True):
    """Holds the contents of `matrix.yaml`."""

    matrix: Annotated[
        dict[str, dict[str, tuple[str | Axes, ...]]],
        doc("For each device: its axes with their values, and the lists `exclude` and `include`."),
    ]
    indexes: Indexes = Indexes()


class Grid(Value, frozen=True):
    """Holds one device's part of the matrix."""

    axes: dict[str, tuple[str, ...]]
    exclude: tuple[Axes, ...] = ()
    include: tuple[Axes, ...] = ()
    where: str = "the command line"


class Job(Value, frozen=True):
    """Holds one combination of the matrix, with all that `resolve` needs."""

    id: str
    axes: Axes
    """What the matrix says: `device`, `torch`, `suite` and any others."""
    settings: Axes
    """`axes` over the profile's defaults; always has `python` and `arch`."""
    suite: Suite
    """With `extends` merged, but not yet varied or filled in: see `nightrig.templates.suite_for`."""
    device: Device
    """Filled in for `settings`. `backend` already reflects the `backend` axis and command line."""
    backend_version: str
    """The backend's release for this cell; empty when it is built from source, or there is none."""
    indexes: Indexes
    """Filled in for the device's variant."""
    root: Path
    """The folder of matrix.yaml."""
    template: str
    """The text of the device's Dockerfile template."""
    notes: tuple[str, ...] = ()

    @property
    def backend_wheel(self) -> str:
        """Returns the path of the wheel file that the user gave as the backend, or ""."""
        path = self.device.backend.path if self.device.backend and not self.backend_version else ""
        return path if path.endswith(".whl") else ""

    @property
    def builds_backend(self) -> bool:
        """Returns whether the backend is built from source."""
        backend = self.device.backend
        has_source = bool(backend and (backend.git or backend.path))
        return has_source and not self.backend_version and not self.backend_wheel
