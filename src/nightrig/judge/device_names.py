"""Replaces or removes the name of a device in a test's id."""

import re

_DEVICE_AND_DTYPE = re.compile(r"CPU(::[^:]*)_cpu(?:_[^:]*)?$|_cpu$")


def cpu_id(test_id: str, device_type: str) -> str:
    """Returns the test's id on the CPU, such as `TestOpsCPU::test_add_cpu` for `TestOpsNPU::test_add_npu`."""
    device = re.escape(device_type)
    name, bracket, parameters = test_id.partition("[")
    if "::" not in name:
        return test_id
    name, generic = re.subn(rf"(?:PRIVATEUSE1|{device.upper()})(?=::[^:]*$)", "CPU", name)
    # In PyTorch's device-generic tests, a dtype may follow the device. Only the last mention is the device.
    ending = "(?:_[^:]*)?$" if generic else "$"
    name = re.sub(rf"(::[^:]*)_{device}(?={ending})", r"\1_cpu", name)
    return name + bracket + re.sub(rf"(?<![^\W_]){device}(?::\d+)?(?![^\W_])", "cpu", parameters)


def function_of(test_id: str, device_type: str) -> str:
    """Returns the test's id without its parameters, device and dtype, so it is the same in every job."""
    return _DEVICE_AND_DTYPE.sub(r"\1", cpu_id(test_id, device_type).partition("[")[0])
