"""What a vendor writes: a profile's contract, its runner labels, and the project's nightrig.yaml."""

import pytest
import yaml

from nightrig.cli import main
from nightrig.config.project import Project
from nightrig.devices.discovery import host_device
from nightrig.errors import ConfigError


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(data))


@pytest.mark.parametrize(
    ("contract", "message"),
    [
        ({"load": "import"}, "`load` must be Python code"),
        ({"use_counter": "n = count()"}, "`use_counter` must be one Python expression"),
        ({"use_function": "a.b()"}, "must be a dotted name"),
        ({"use_function": "a.b", "use_counter": "a.n"}, "cannot both be set"),
        ({"unsupported": "no (kernel"}, "is not a regular expression"),
    ],
)
def test_a_mistake_in_a_contract_names_its_line(tmp_path, contract, message):
    write(tmp_path / "images/toy.yaml", {"type": "toy", "contract": contract})
    with pytest.raises(ConfigError, match=rf"toy\.yaml:[23]\b.*{message}"):
        Project(tmp_path).device("toy")


def test_a_backend_s_folder_replaces_the_inherited_repository_and_the_reverse(tmp_path):
    write(tmp_path / "images/mine.yaml", {"extends": "npu", "backend": {"path": "fork"}})
    write(tmp_path / "images/theirs.yaml", {"extends": "mine", "backend": {"git": "../repository"}})
    mine, theirs = (Project(tmp_path).device(name).backend for name in ("mine", "theirs"))
    assert (mine.git, mine.path, mine.package) == ("", "fork", "torch-npu")
    assert (theirs.git, theirs.path) == ("../repository", "")


def test_a_device_without_a_node_is_never_taken_for_this_host_s_own(tmp_path):
    assert host_device({name: Project(tmp_path).device(name) for name in ("jax", "xla")}) == "cpu"


@pytest.mark.parametrize(("labels", "warned"), [([], True), (["ubuntu-latest"], False)])
def test_a_profile_without_labels_is_not_sent_to_a_hosted_runner_in_silence(tmp_path, capsys, labels, warned):
    write(tmp_path / "images/toy.yaml", {"type": "toy", "host": {"runner_labels": labels}})
    grid = {"torch": "2.13.0", "suite": "smoke"}
    write(tmp_path / "matrix.yaml", {"matrix": dict.fromkeys(("toy", "sim", "cpu"), grid)})
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GITHUB_OUTPUT", raising=False)
        assert main(["plan", "--github", "--matrix", str(tmp_path)]) == 0
    assert capsys.readouterr().err.count("has no host.runner_labels") == warned


@pytest.fixture
def with_host_file(tmp_path, monkeypatch):
    monkeypatch.setenv("NIGHTRIG_CONFIG", str(tmp_path / "host"))
    settings = {"store": "results", "secrets": ["A"], "base_images": {"npu": "n"}, "network": "host"}
    write(tmp_path / "host/nightrig.yaml", settings)

    def project(**own):
        write(tmp_path / "project/nightrig.yaml", own)
        return Project(tmp_path / "project")

    return project


def test_a_project_s_settings_extend_the_host_s(with_host_file, tmp_path):
    own = {"wheelhouses": "wheels", "secrets": "B", "base_images": {"cpu": "c"}, "network": "none"}
    project = with_host_file(extends="host", **own)
    host = project.host()
    assert (host.store, host.wheelhouses) == (f"{tmp_path}/host/results", (f"{tmp_path}/project/wheels",))
    assert (host.secrets, host.base_images, host.network) == (("A", "B"), {"npu": "n", "cpu": "c"}, "none")
    assert project.hidden_settings() == ""


def test_a_project_that_hides_the_host_s_settings_says_which(with_host_file, capsys):
    project = with_host_file(network="none", base_images={"cpu": "c"})
    assert project.host().store == ""
    assert main(["plan", "--matrix", str(project.root), "--device=cpu", "--torch=none", "--suite=smoke"]) == 0
    assert "hides base_images, secrets, store of " in capsys.readouterr().err
    alone = with_host_file(extends="none")
    assert (alone.host().store, alone.hidden_settings()) == ("", "")


def test_init_without_the_module_writes_a_profile_that_loads_and_refuses_other_text(tmp_path, capsys):
    assert main(["init", str(tmp_path), "--backend", "my backend"]) == 2
    with pytest.MonkeyPatch.context() as patch:
        (tmp_path / "torch.py").write_text("")
        patch.setenv("PYTHONPATH", str(tmp_path))
        assert main(["init", str(tmp_path), "--backend", "torch_acme"]) == 0
    assert "No module named 'torch_acme'" in capsys.readouterr().err
    device = Project(tmp_path).device("acme")
    assert (device.backend.package, device.contract.load) == ("torch-acme", "import torch_acme")
