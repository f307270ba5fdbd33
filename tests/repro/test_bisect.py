"""`nightrig bisect` and `run --bisect`, on planted regressions."""

import datetime
import json
import signal
import textwrap

import pytest

from support.gitrepo import GitServer, Repository
from support.index import commit_of, wheel
from support.project import finish
from support.services import wait_for

TEST = "test_suite.py::T::test_b"
START = datetime.date(2026, 9, 1)


def day(number):
    return int(f"{START + datetime.timedelta(number):%Y%m%d}")


def version(number):
    return f"2.15.0.dev{day(number)}+cpu"


def case(body, imports="torch"):
    """unittest starts faster than pytest, and a bisection starts it often."""
    head = f"import unittest, {imports}\nclass T(unittest.TestCase):\n    def test_b(self):\n"
    return head + textwrap.indent(textwrap.dedent(body), " " * 8) + "\n"


def suite(project, index, text, **settings):
    project.suite("s", text, unittest=["test_suite.py"], **settings)
    project.matrix("s", torch="nightly", indexes=index.indexes)


def night(project, code, *words):
    run = project.run("--out", "night", "--refresh", *words)
    assert run.code == code, run
    return run


def bisect(project, *words, test=TEST):
    done = project.nightrig("bisect", "night", "--test", test, "--json", *words)
    assert done.code == 0, done
    return done


def ends(done):
    culprit = done.json["culprit"]
    return culprit["name"], culprit["last_good"], culprit["first_bad"]


def test_sixty_nightlies_with_gaps_and_broken_nights(project, index, tmp_path):
    days = [number for number in range(70) if number % 7 != 5]
    broken = {
        35: "raise ImportError('libtorch_cpu.so: undefined symbol')",
        34: "def add(a, b): raise KeyError",
    }
    assert len(days) == 60
    for number in days:
        index.add_nightly(
            day(number), code=broken.get(number, f"def add(a, b): return a + b + {number >= 20}")
        )
    index.add(wheel("helper", "1.0"))
    log = tmp_path / "log"
    body = f"""
        print(torch.__version__, os.stat(helper.__file__).st_ino, file=open({str(log)!r}, "a"), flush=True)
        self.assertEqual(torch.add(1, 1), 2)
    """
    suite(project, index, case(body, "os, helper, torch"), install=["helper"])
    night(project, 1)
    index.add(wheel("helper", "2.0"))
    index.requests.clear()
    log.unlink()

    words = ("bisect", "night", "--test", TEST, "--good", f"nightly-{day(0)}", "--repeat", "1")
    first = project.start(*words)
    wait_for(lambda: log.exists() and (version(34) in log.read_text() or first.poll() is not None))
    first.send_signal(signal.SIGINT)
    assert finish(first).code == 130
    done = bisect(project, *words[4:])

    assert ends(done) == ("torch", version(18), version(20))
    commits = f"{commit_of(version(18))}...{commit_of(version(20))}"
    assert done.json["culprit"]["link"] == f"https://github.com/pytorch/pytorch/compare/{commits}"
    assert "has a nightly for 1 day between the two" in done.err
    probes = done.json["probes"][2:]
    assert len(probes) <= 9
    skipped = {probe["name"] for probe in probes if probe["answer"] == "skip"}
    assert skipped == {f"torch {version(number)}" for number in broken}
    ran = [line.split() for line in log.read_text().splitlines()]
    assert [torch for torch, _ in ran].count(version(0)) == 1, "the second command repeats no finished probe"
    assert len({inode for _, inode in ran}) == 1, "every probe has the very same files of other packages"
    fetched = [path for path in index.requests if path.endswith(".whl")]
    assert all("/torch-" in path for path in fetched) and len(fetched) <= len(probes) + 1


def test_a_dependency_is_named_by_an_unattended_run_and_report_keeps_it(project, index, tmp_path):
    project.settings(store=str(tmp_path / "store"))
    suite(project, index, case("self.assertTrue(guilty.FINE)", "guilty"), install=["guilty", "late"])
    for number, release in enumerate(("1.0", "2.0")):
        index.add_nightly(day(number))
        index.add(wheel("late", release, requires=["added"] * number), wheel("added", "1"))
        index.add(wheel("guilty", release, code=f"FINE = {not number}"))
        run = night(project, number, "--bisect")
    culprit = "guilty: last good 1.0, first bad 2.0"
    assert [group["culprit"] for group in run.job["groups"]] == [culprit]
    assert culprit in run.err and culprit in (project.path / "night/summary.md").read_text()
    merged = project.nightrig("report", tmp_path / "store" / run.json["id"], "--out", "merged", "--json")
    assert [group["culprit"] for group in merged.job["groups"]] == [culprit], merged

    late = night(project, 1, "--bisect", "0.01")
    assert "the time is up; to go on: nightrig bisect" in late.err
    # Tonight's search found nothing, but the cause keeps the culprit of the night before.
    assert [group["culprit"] for group in late.job["groups"]] == [culprit]
    assert not any(
        "first bad" in file.read_text() for file in project.path.glob("night/jobs/*/culprits.json")
    )


def test_a_commit_of_the_suite_is_named(project, index, tmp_path):
    with GitServer(tmp_path / "git") as server:
        repository = server.repository("suite")
        repository.commit(
            {"test_suite.py": case("self.assertEqual(open('data').read(), 'ok')"), "data": "ok"}
        )
        source = {"git": repository.url, "ref": "main"}
        suite(project, index, "", source=source)
        index.add_nightly(day(0))
        night(project, 0)
        commits = [
            repository.commit({"data": "ok" if n < 2 else "no", "n": str(n)}, f"Step {n}") for n in range(4)
        ]
        night(project, 1)
        done = bisect(project, "--repeat", "1")
        assert ends(done) == ("suite source", commits[1], commits[2])
        assert done.json["culprit"]["subject"] == "Step 2" and "subject    Step 2" in done.err


@pytest.mark.parametrize("kind", ["git", "path"])
@pytest.mark.slow
def test_a_git_folder_is_searched_by_commit(project, index, tmp_path, kind):
    """A plain folder may be part of a checkout, and may have files and changes that are not committed."""
    repository, part = Repository(tmp_path / "checkout"), "" if kind == "git" else "tests/"
    text = case("self.assertEqual(open('data').read(), 'ok')", "os")
    repository.commit({f"{part}test_suite.py": text, f"{part}data": "ok"})
    (repository.folder / part / "untracked").write_text("x")
    project.suite("s", "", unittest=["test_suite.py"], source={kind: str(repository.folder / part)})
    project.matrix("s")
    night(project, 0)
    commits = [
        repository.commit({f"{part}data": "ok" if n < 2 else "no", f"{part}n": str(n)}, f"Step {n}")
        for n in range(4)
    ]
    night(project, 1)
    repository.commit({f"{part}data": "ok"}, "Mend it")
    done = bisect(project, "--repeat", "1")
    assert (*ends(done), done.json["culprit"]["subject"]) == ("suite source", *commits[1:3], "Step 2")
    if kind == "path":
        night(project, 0)
        (repository.folder / part / "data").write_text("edited")
        night(project, 1)
        head = repository.git("rev-parse", "HEAD")
        assert ends(bisect(project, "--repeat", "1"))[1:] == (head, f"{head} with uncommitted changes")


@pytest.mark.slow
def test_each_culprit_of_a_group_names_the_tests_that_it_was_proved_for(project, index, tmp_path):
    project.settings(store=str(tmp_path / "store"))
    text = "import unittest, torch\nclass T(unittest.TestCase):\n" + "".join(
        f"    def test_{name}(self): assert {name[0]!r} not in torch.BROKEN, 'not close'\n"
        for name in ("a1", "a2", "b")
    )
    suite(project, index, text)
    index.add_nightly(day(0), code="BROKEN = ''")
    night(project, 0)
    index.add_nightly(day(1), code="BROKEN = 'a'")
    index.add_nightly(day(3), code="BROKEN = 'ab'")
    (group,) = night(project, 1, "--bisect").job["groups"]
    answers = {
        each.partition(" https")[0].partition(": torch: ")[::2] for each in group["culprit"].split("; ")
    }
    test = "test_suite.py::T::test_"
    assert answers == {
        (f"for {test}a1, {test}a2", f"last good {version(0)}, first bad {version(1)}"),
        (f"for {test}b", f"last good {version(1)}, first bad {version(3)}"),
    }
    assert "has a nightly for 1 day between the two" in (project.path / "night/summary.md").read_text()
    assert len(list(project.path.glob("night/bisections/*"))) == 2


def test_a_flaky_test_gets_no_culprit_even_if_it_seems_steady(project, index, tmp_path):
    """Whatever the torch, it passes only its first two tries, and then every tenth."""
    project.settings(store=str(tmp_path / "store"))
    script = 'printf x >> "$TALLY"; n=$(wc -c < "$TALLY"); [ $n -le 2 ] || [ $((n % 10)) = 0 ]'
    command = f'TALLY={tmp_path}/$(python -c "import torch; print(torch.__version__)") sh dice.sh'
    project.suite("s", {"dice.sh": script}, commands={"dice": command})
    project.matrix("s", torch="nightly", indexes=index.indexes)
    index.add_nightly(day(0))
    night(project, 0)
    index.add_nightly(day(1))
    (tmp_path / version(1)).write_text("xx")
    (group,) = night(project, 1, "--bisect").job["groups"]
    assert group["culprit"] == "" and "dice is flaky" in group["bisect_notes"][0]
    assert "dice is flaky" in (project.path / "night/report.html").read_text()


BUILDER = """
import os, zipfile, torch
assert not torch.BREAKS_BUILDS, "no member named at::old"
os.makedirs("dist")
with zipfile.ZipFile("dist/plugin-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("plugin.py", f"BUILT_FOR = {torch.__version__!r}\\nFINE = {open('fine').read()}")
    wheel.writestr("plugin-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: plugin\\nVersion: 1\\n")
    wheel.writestr("plugin-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
    wheel.writestr("plugin-1.dist-info/RECORD", "")
"""


@pytest.mark.slow
def test_a_backend_is_rebuilt_for_each_night_and_its_commit_is_named(project, index, tmp_path):
    with GitServer(tmp_path / "git") as server:
        repository = server.repository("plugin")
        metadata = "[project]\nname = 'plugin'\nversion = '1'\n[build-system]\nrequires = []\n"
        repository.commit({"build.py": BUILDER, "fine": "True", "pyproject.toml": metadata})
        backend = {"package": "plugin", "module": "plugin", "git": repository.url, "build": "python build.py"}
        project.write("images/cpu.yaml", {"extends": "cpu", "backend": backend})
        body = "assert plugin.BUILT_FOR == torch.__version__, 'stale'\nself.assertTrue(plugin.FINE)"
        suite(project, index, case(body, "torch, plugin"))
        index.add_nightly(day(0), code="BREAKS_BUILDS = False")
        night(project, 0)
        commits = [repository.commit({"fine": str(n < 1), "n": str(n)}) for n in range(2)]
        index.add_nightly(day(1), code="BREAKS_BUILDS = False")
        night(project, 1)
        assert ends(bisect(project, "--repeat", "1")) == ("backend source", commits[0], commits[1])
        (repository.folder / "fine").write_text("True")
        mended = project.nightrig("repro", "night", "--test", TEST, "--backend", repository.folder)
        assert mended.code == 0 and "\n  backend source " in mended.err, mended

        index.add_nightly(day(2), code="BREAKS_BUILDS = True")
        night(project, 1)
        done = bisect(project, "--repeat", "1", "--good", version(1), test="nightrig::backend-build")
        assert ends(done) == ("torch", version(1), version(2))


@pytest.mark.slow
def test_kept_nights_outlive_the_index_and_a_skipped_one_widens_the_answer(project, index, tmp_path):
    project.settings(store=str(tmp_path / "store"), keep_wheels=True)
    suite(project, index, case("self.assertTrue(torch.FINE)"))
    for number, code in enumerate(("FINE = True", "", "FINE = False")):
        index.add_nightly(day(number), code=code)
        project.write("suites/s/note", f"each night has a source of its own: {number}")
        night(project, int(number > 0))
    index.remove("torch")
    project.env["NIGHTRIG_CACHE"] = str(tmp_path / "empty")
    done = bisect(project, "--repeat", "1")
    assert ends(done) == ("torch", version(0), version(2))
    (untested,) = done.json["culprit"]["untested"]
    assert version(1) in untested and "another failure: AttributeError" in untested


@pytest.mark.slow
def test_a_flaky_failure_is_repeated(project, index, tmp_path):
    """Each bad night passes its first try, and every third one."""
    for number in range(3):
        index.add_nightly(day(number), code=f"BAD = {number >= 1}")
    script = f"""
        import torch
        with open({str(tmp_path)!r} + "/" + torch.__version__, "a") as tally:
            tally.write("x")
            assert not torch.BAD or tally.tell() % 3 == 1, "now and then"
    """
    project.suite("s", {"dice.py": script}, commands={"dice": "python dice.py"})
    project.matrix("s", torch="nightly", indexes=index.indexes)
    (tmp_path / version(2)).write_text("x")
    night(project, 1)
    done = bisect(project, "--good", version(0), test="dice")
    assert ends(done) == ("torch", version(0), version(1))
    assert done.json["repeats"] > 3
    assert json.loads(next(project.path.glob("runs/*/bisect.json")).read_text()) == done.json


@pytest.mark.slow
def test_a_failure_that_depends_on_order_is_reproduced_and_probed_in_order(project, index, refusal):
    for number in range(3):
        index.add_nightly(day(number), code=f"LEAKS = {number >= 1}; leaked = False")
    others = "    def test_a(self): torch.leaked = torch.LEAKS\n    def test_after_a(self): pass\n"
    suite(project, index, case("self.assertFalse(torch.leaked)") + others)
    night(project, 1)
    again = project.nightrig("repro", "night", "--test", TEST, "--json")
    assert again.code == 1 and again.json["repro"]["same_failure"], again
    assert again.json["repro"]["tests"][0]["after"] == ["test_suite.py::T::test_a"]
    assert "depends on order" in again.err

    done = bisect(project, "--good", version(0), "--repeat", "1")
    assert ends(done) == ("torch", version(0), version(1))
    assert done.json["after"] == ["test_suite.py::T::test_a", "test_suite.py::T::test_after_a"]

    words = ("bisect", "night", "--test", TEST)
    assert "give one with --good" in refusal(*words)
    assert "has the same failure" in refusal(*words, "--good", version(1), "--repeat", "1")
    assert "is not older" in refusal(*words, "--good", version(1), "--bad", version(0))
