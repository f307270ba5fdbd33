"""The shipped suites on small repositories of each upstream's shape, with stand-ins for torch and an NPU."""

import textwrap

import pytest

from support import index
from support.gitrepo import Repository
from support.project import Folder

TORCH = "2.13.0+cpu"

TORCH_CODE = """
import os, types

allocated = 0

def ones(size, device="cpu"):
    global allocated
    assert device == "cpu" or device in globals(), f"{device} is not registered"
    allocated += size * (device != "cpu")
    return types.SimpleNamespace(sum=lambda: types.SimpleNamespace(item=lambda: size))

if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
    try:
        import torch_npu
    except ModuleNotFoundError:
        pass
"""

# Like some releases of the real one, it leaves autoloading off for child processes.
BACKEND_CODE = """
import os, torch, types

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
torch.npu = types.SimpleNamespace(
    device_count=lambda: 1, max_memory_allocated=lambda chip: torch.allocated, memory_stats=lambda chip: {}
)
"""

NPU = {
    "type": "npu",
    "variant": "cpu",
    "base_image": "unused",
    "backend": {"package": "torch-npu", "module": "torch_npu"},
    "host": {"simulated_chips": 2, "visible": "ASCEND_RT_VISIBLE_DEVICES"},
}


class Rig(Folder):
    """GitHub's addresses lead to local repositories."""

    def __init__(self, path, wheelhouse):
        self.wheels, self.hub = path / "wheels", path / "hub"
        super().__init__(path / "project", wheelhouse, self.wheels)
        self.settings(mirrors={"https://github.com/": self.hub.as_uri() + "/"})
        self.env["NIGHTRIG_LEASES"] = str(path / "leases")
        self.write("images/npu.yaml", NPU)
        self.torch()
        index.wheel("torch-npu", "2.13.0", code=BACKEND_CODE).save(self.wheels)
        index.wheel("torchvision", "0.28.0+cpu", requires=["torch==2.13.0"]).save(self.wheels)

    def torch(self, **options):
        index.torch(TORCH, code=TORCH_CODE, **options).save(self.wheels)

    def packages(self, *names):
        for name in names:
            index.wheel(name, "1.0").save(self.wheels)

    def upstream(self, name, files):
        repository = Repository(self.hub / name)
        repository.commit({path: textwrap.dedent(text) for path, text in files.items()})
        return repository

    def shipped(self, suite, device, *words, **options):
        self.matrix(suite, device=device, torch="2.13.0")
        return self.run("--device", device, *words, **options)


@pytest.fixture
def rig(tmp_path, wheelhouse):
    return Rig(tmp_path, wheelhouse)
