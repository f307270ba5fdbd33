import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from nightrig.config.project import Project
from nightrig.devices.discovery import host_device, require, survey
from nightrig.devices.npu_smi import unusable_chips
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.templates import device_for
from nightrig.values.device import Access, Reading
from support.ascend import AscendHost, npu_smi


def problems(found):
    return {chip.id: chip.problem for chip in found.chips if chip.problem}


def test_chips_come_from_nodes_in_numeric_order(tmp_path):
    host = AscendHost(tmp_path / "odd [name]", chips=(0, 2, 10, 11))
    found = survey(host.device.host)
    assert [chip.id for chip in found.chips] == ["0", "2", "10", "11"]
    assert (found.driver, found.missing, problems(found)) == ("24.1.rc2.2", (), {})


def test_busy_and_unhealthy_chips(tmp_path):
    host = AscendHost(tmp_path)
    host.report(health={0: "Warning", 1: "Critical"}, processes={1: 7, 3: 4242})
    found = survey(host.device.host)
    assert problems(found) == {"1": "unhealthy (Critical)", "3": "in use by process 4242"}
    assert [chip.id for chip in found.chips if chip.busy] == ["3"]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.sampled_from(["910b", "a3", "310p"]), st.dictionaries(st.integers(0, 15), st.sampled_from("-bu")))
def test_every_npu_smi_layout(layout, states):
    chips = sorted(states)
    text = npu_smi(
        layout,
        chips,
        health={chip: "Alarm" for chip in chips if states[chip] == "u"},
        processes={chip: 1000 + chip for chip in chips if states[chip] == "b"},
    )
    found = unusable_chips(text, [str(chip) for chip in chips])
    assert {int(id): "b" if chip.busy else "u" for id, chip in found.items()} == {
        chip: state for chip, state in states.items() if state != "-"
    }


def test_npu_smi_in_a_container_numbers_from_zero():
    assert list(unusable_chips(npu_smi("310p", [0, 1], processes={1: 9}), ["4", "6"])) == ["6"]


@pytest.mark.parametrize(
    ("output", "busy"),
    [
        ("dcmi model initialized failed, because the device is used. ret is -8020", True),
        ("DrvMngGetConsoleLogLevel failed.\ndcmi module initialize failed. ret is -8005\n", True),
        ("dcmi module initialize failed. ret is -80201", False),
        ("| a layout | of the | future |", False),
    ],
)
def test_npu_smi_errors(output, busy):
    assert [chip.busy for chip in unusable_chips(output, ["0", "1"]).values()] == [True, True] * busy


def test_nvidia_smi(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("""#!/bin/sh
case "$*" in
  *=index*) printf '0\\n1\\n2\\n3\\n' ;;
  *=driver_version*) printf '580.65.06\\n580.65.06\\n' ;;
  --id=1*apps*) echo 4242 ;;
  --id=0*ecc*) echo '[N/A]' ;;
  --id=2*ecc*) echo 12 ;;
  --id=3*ecc*) echo '[GPU requires reset]' ;;
  *ecc*) echo 0 ;;
esac
""")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    found = survey(Project(tmp_path).device("cuda").host)
    assert found.driver == "580.65.06"
    assert problems(found) == {
        "1": "in use (4242)",
        "2": "unhealthy (12)",
        "3": "unhealthy ([GPU requires reset])",
    }


def test_require_says_what_is_missing(tmp_path, monkeypatch):
    host = AscendHost(tmp_path, chips=(0, 1))
    device = host.device

    def refuses(message, constraint="", ids=None):
        with pytest.raises(InfrastructureError, match=message):
            require("npu", device, constraint, ids)

    assert require("npu", device, ">=24.1,<25", ["1"]).driver == "24.1.rc2.2"
    refuses("needs npu driver >=25.2, and this host has 24.1.rc2.2", ">=25.2")
    refuses("--device-ids names chip 5, and this host's npu chips are 0, 1", ids=["1", "5"])
    with monkeypatch.context() as patch:
        patch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
        refuses("ASCEND_RT_VISIBLE_DEVICES names no chip")
    host.report(health={1: "Alarm"})
    refuses(r"no npu chip is healthy: chip 1 is unhealthy \(Alarm\)", ids=["1"])
    host.version.unlink()
    refuses("lacks .*version.info")
    assert require("npu", device, containers=False).driver == ""
    with pytest.raises(InfrastructureError, match="version is unknown; cannot read"):
        require("npu", device, ">=1", containers=False)
    for chip in host.chips:
        (host.dev / f"davinci{chip}").unlink()
    refuses(r"no npu chip \(no .*/davinciN\).*Install the Ascend driver")


@pytest.mark.parametrize(
    "access", [Access(node="/x/chip0"), Access(chips=Reading(command=("true",), pattern="("))]
)
def test_a_wrong_profile_is_a_configuration_error(access):
    with pytest.raises(ConfigError, match="a device profile's"):
        survey(access)


def test_host_device(tmp_path):
    npu = AscendHost(tmp_path).device
    profiles = {name: Project(tmp_path).device(name) for name in ("cpu", "sim")}
    profiles["absent"] = replace(npu, host=Access(chips=Reading(command=(str(tmp_path / "no-tool"),))))
    assert host_device(profiles) == "cpu"
    assert host_device(profiles | {"npu": npu}) == "npu"


@pytest.mark.parametrize(
    ("name", "axes", "expected"),
    [
        ("cpu", {}, ("cpu", "python:3.12-slim", "apt", "")),
        ("sim", {}, ("cpu", "python:3.12-slim", "apt", "")),
        ("cuda", {"cuda": "12.6.3"}, ("cu126", "python:3.12", "apt", "nvidia.com/gpu")),
        ("rocm", {}, ("rocm7.14", "python:3.12", "apt", "amd.com/gpu")),
        ("xpu", {}, ("xpu", "ubuntu:24.04", "apt", "gpu.intel.com/i915")),
        ("xpu", {"kernel_driver": "xe"}, ("xpu", "ubuntu:26.04", "apt", "gpu.intel.com/xe")),
        (
            "npu",
            {},
            ("cpu", "quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.11", "apt", "huawei.com/Ascend910"),
        ),
        (
            "npu",
            {"cann": "8.3.RC1", "chip": "310P", "os": "openEuler24.03"},
            ("cpu", "quay.io/ascend/cann:8.3.rc1-310p-openeuler24.03-py3.11", "yum", "huawei.com/Ascend310P"),
        ),
    ],
)
def test_shipped_profiles(tmp_path, name, axes, expected):
    profile = Project(tmp_path).device(name)
    device = device_for(profile, {"device": name, "python": "3.12"} | profile.axes | axes)
    assert (device.variant, device.base_image, device.package_manager, device.host.resource) == expected
