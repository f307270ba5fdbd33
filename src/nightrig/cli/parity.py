"""`nightrig parity` is `python -m nightrig.parity`, with the backend contract of the device's profile."""

import argparse
import os

from nightrig.parity import cli
from nightrig.parity.cli import EXAMPLES, add_arguments

__all__ = ["EXAMPLES", "add_arguments", "main"]

_CONTRACT = "NIGHTRIG_CONTRACT"


def main(args: argparse.Namespace) -> int:
    device = getattr(args, "device", None) or os.environ.get("NIGHTRIG_DEVICE", "")
    if device and _CONTRACT not in os.environ:
        _export_contract(device.partition(":")[0])
    return cli.main(args)


def _export_contract(device_type: str) -> None:
    """Passes on the contract of the profile with this name.

    The profile's `env` is left out: on a host, it could move the work from a real chip to a CPU client.
    """
    import msgspec

    from nightrig.config.project import Project
    from nightrig.templates import filled

    project = Project.find(None)
    if device_type in project.names("images"):
        profile = project.device(device_type)
        contract = filled(profile.contract, profile.axes | {"device": profile.type, "profile": device_type})
        os.environ[_CONTRACT] = msgspec.json.encode(contract).decode()
