import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig import paths
from nightrig.config.jobs import find_jobs
from nightrig.config.matrix import combinations, job_id
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.values.job import Grid
from nightrig.values.plan import Choice

MATRIX = """
matrix:
  npu:
    torch: [nightly, 2.12.0]
    cann: [9.1.0, 9.0.0]
    driver: ">=25.2"
    suite: [einops, safetensors]
    exclude:
      - {torch: nightly, cann: 9.0.0}
  cpu:
    torch: 2.13.0
    suite: [smoke]
    include:
      - {torch: none, suite: einops}
"""


@pytest.fixture
def jobs(tmp_path):
    (tmp_path / "matrix.yaml").write_text(MATRIX)
    return lambda **choice: {job.id: job for job in find_jobs(Project(tmp_path), Choice(**choice))}


def test_include_follows_github():
    include = (
        {"color": "green"},
        {"color": "pink", "animal": "cat"},
        {"fruit": "apple", "shape": "circle"},
        {"fruit": "banana"},
        {"fruit": "banana", "animal": "cat"},
    )
    cells = combinations(Grid({"fruit": ("apple", "pear"), "animal": ("cat", "dog")}, (), include))
    assert ["/".join(cell.values()) for cell in cells] == [
        "apple/cat/pink/circle",
        "apple/dog/green/circle",
        "pear/cat/pink",
        "pear/dog/green",
        "banana",
        "banana/cat",
    ]


def test_ids_and_backends(jobs):
    found = jobs(suites=("einops",))
    assert {name: job.backend_version for name, job in found.items()} == {
        "npu-nightly-cann9.1.0-driver_ge25.2-einops": "",
        "npu-2.12.0-cann9.1.0-driver_ge25.2-einops": "2.12.0",
        "npu-2.12.0-cann9.0.0-driver_ge25.2-einops": "2.12.0",
        "cpu-2.13.0-einops": "",
        "cpu-none-einops": "",
    }
    assert "says nothing of it on 9.0.0" in found["npu-2.12.0-cann9.0.0-driver_ge25.2-einops"].notes[0]


def test_torch_replaces_the_axis_and_the_toolkit_picks_the_backend(jobs):
    found = jobs(devices=("npu",), torches=("2.9.0",), suites=("smoke",))
    assert [job.backend_version for job in found.values()] == ["2.9.0.post6", "2.9.0.post2"]


def test_a_job_spelled_out_needs_no_matrix(tmp_path):
    choice = Choice(devices=("sim",), suites=("smoke",), torches=("2.13.0",))
    assert [job.id for job in find_jobs(Project(tmp_path), choice)] == ["sim-2.13.0-smoke"]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"only": ("cpu-smoke",)}, "cpu-2.13.0-smoke"),
        ({"devices": ("cuda",)}, "only jobs for: npu, cpu"),
        ({"devices": ("cpu",), "backend": "@main"}, "no selected job has a backend"),
        ({"suites": ("smok",)}, "did you mean 'smoke'"),
        ({"sources": ("timm=@v1",)}, "no selected job has the suite 'timm'"),
        ({"sources": ("einops=@v1",)}, "does not come from git"),
    ],
)
def test_a_selection_that_matches_nothing_lists_what_exists(jobs, choice, message):
    with pytest.raises(ConfigError, match=message):
        jobs(**choice)


@pytest.mark.parametrize(
    ("place", "git", "ref", "path"),
    [
        ("@abc123", "https://gitcode.com/Ascend/pytorch.git", "abc123", ""),
        ("https://me@example.com/fork.git", "https://me@example.com/fork.git", "master", ""),
        ("git@example.com:me/fork.git@fix/it", "git@example.com:me/fork.git", "fix/it", ""),
        ("/home/me/npu@2", "", "", "/home/me/npu@2"),
    ],
)
def test_a_swapped_backend_is_built_from_source(jobs, place, git, ref, path):
    job = jobs(backend=place)["npu-2.12.0-cann9.1.0-driver_ge25.2-einops"]
    backend = job.device.backend
    assert (backend.git, backend.ref, backend.path, job.backend_version) == (git, ref, path, "")


def test_every_shipped_suite_expands_on_every_shipped_device():
    project = Project(paths.builtin_folder())
    devices, suites = tuple(project.names("images")), tuple(project.names("pipelines"))
    found = find_jobs(project, Choice(devices=devices, suites=suites, torches=("nightly",)))
    assert len(found) == len(devices) * len(suites)


def test_too_many_combinations_are_refused():
    with pytest.raises(ConfigError, match="the limit is 100,000"):
        combinations(Grid({name: tuple("0123456789") for name in "abcdefghijkl"}))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text(min_size=1, max_size=150), min_size=2, max_size=2, unique=True))
def test_ids_are_safe_and_tell_values_apart(values):
    first, second = (job_id({"device": "cpu", "torch": "none", "suite": "s", "x": value}) for value in values)
    assert re.fullmatch(r"[A-Za-z0-9._-]{1,100}", first)
    assert ".." not in first
    assert first != second
