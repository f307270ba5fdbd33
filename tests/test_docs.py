"""The manual: `sh` blocks are run, and every other nightrig command that it shows is parsed."""

import re
import shlex
from pathlib import Path

import pytest

from nightrig.cli import COMMANDS, build_parser
from support.project import Folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def parses(line):
    """argparse exits on a command that it does not accept."""
    commands = [shlex.split(command.partition(" > ")[0], comments=True) for command in line.split("&&")]
    ours = [words[1:] for words in commands if words[:1] == ["nightrig"]]
    return all(build_parser(words[0]).parse_args(words).main for words in ours)


MODELS = """
import pytest

@pytest.mark.parametrize("model", ["2-resnet18"])
def test_model_backward(model): pass

def test_broken(): pass
"""


def example_project(project):
    """Small suites under the names that the manual uses, with one night behind them."""
    for name in ("timm", "pytorch"):
        project.suite(name, {"tests/test_models.py": MODELS}, baseline=f"baselines/{name}.yaml")
    project.write("baselines/pytorch.yaml", {"known": [{"tests": "*::test_broken", "skip": True}]})
    project.write(".pytorch-disabled-tests.json", '{"test_x (__main__.TestFoo)": ["", []]}')
    project.write(
        "images/npu.yaml", {"extends": "npu", "host": {"node": str(project.path / "davinci{chip}")}}
    )
    grids = {"npu": {"torch": "nightly", "suite": "timm"}, "cpu": {"torch": "none", "suite": "timm"}}
    project.write("matrix.yaml", {"matrix": grids})
    assert project.run().code == 0


# The README's are run on an installed wheel, in tests/flow/test_entry_points.py.
@pytest.mark.parametrize("page", [page for page in pages_with("sh") if page.id != "README.md"])
def test_commands_run(page, tmp_path, wheelhouse, torch_wheelhouse):
    project = Folder(tmp_path, wheelhouse, torch_wheelhouse)
    example_project(project)
    done = project.shell("\n".join(blocks(page, "sh")))
    assert done.code == 0, done


@pytest.mark.parametrize("page", pages_with("console"))
def test_commands_that_need_hardware_or_a_recorded_run_parse(page):
    lines = [
        line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")
    ]
    assert all(map(parses, lines))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        build_parser(command).parse_args([command, "--help"])
    examples = capsys.readouterr().out.rpartition("examples:")[2].strip().splitlines()
    assert any(f"nightrig {command}" in line for line in examples)
    assert all(map(parses, examples))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
        assert page.name in (ROOT / "README.md").read_text() or page.name == "README.md"
