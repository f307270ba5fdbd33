"""What holds for every shipped suite, and needs no job to run."""

import re
from pathlib import Path

import pytest

from nightrig.config.project import Project
from nightrig.templates import suite_for

ROOT = Path(__file__).parents[2]
ECOSYSTEM = ["timm", "transformers-examples", "pytorch-examples", "torchbench", "pytorch"]
DEVICES = {"cpu": "cpu", "npu": "npu", "cuda": "cuda", "rocm": "cuda", "xpu": "xpu", "sim": "sim"}


def on(profile, name):
    return suite_for(Project(ROOT).suite(name), DEVICES[profile], {"device": profile})


@pytest.mark.parametrize("profile", DEVICES)
@pytest.mark.parametrize("name", ECOSYSTEM)
def test_a_smoke_suite_is_a_small_part_of_its_full_one(name, profile):
    full, smoke = on(profile, name), on(profile, f"{name}-smoke")
    assert (smoke.source, smoke.env, smoke.expect) == (full.source, full.env, full.expect)
    assert (full.shards, smoke.shards) == ("auto", 1)
    assert 0 < smoke.min_tests < full.min_tests
    assert "" not in full.env.values()
    for suite in (full, smoke):
        assert suite.uses_device
        assert not suite.commands or suite.min_tests == len(suite.commands)


@pytest.mark.parametrize("name", ["transformers-examples", "transformers-examples-smoke", "torchbench"])
def test_the_image_has_the_libraries_for_images_and_sound(rig, name):
    shown = rig.nightrig("plan", "--show", "--device", "cpu", "--torch", "2.13.0", "--suite", name)
    assert {"libgl1", "libglib2.0-0", "libsndfile1"} <= set(re.findall(r"[\w.-]+", shown.out)), shown


def test_the_manual_names_every_shipped_suite():
    manual = (ROOT / "docs/suites.md").read_text()
    assert [file.stem for file in (ROOT / "pipelines").iterdir() if f"`{file.stem}`" not in manual] == []
