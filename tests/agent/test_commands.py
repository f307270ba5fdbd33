from nightrig.values.events import Problem
from nightrig.values.suite import Command

PASSED = '<testsuite><testcase classname="k" name="a"/></testsuite>'
FAILED = '<testsuite><testcase classname="k" name="a"><failure/></testcase></testsuite>'


def problems(done):
    """Maps each command that has a problem to the problem's text."""
    return dict(problem.message.split("`", 1)[1].split("`: ", 1) for problem in done.all(Problem))


def test_what_no_case_explains_is_a_problem_that_no_baseline_can_list(run):
    commands = {
        "explained": Command("cp failed.xml r.xml; date +%N; exit 1", junit="r.xml"),
        "no file": Command("exit 4", junit="r.xml"),
        "killed": Command("kill -KILL $$", junit="r.xml"),
        "cut": Command("head -c 70 failed.xml > r.xml; exit 1", junit="r.xml"),
        "gate": Command("cp passed.xml r.xml; exit 1", junit="r.xml"),
        "wrong device": Command("cp failed.xml r.xml; echo cpu; exit 1", junit="r.xml", expect=("npu",)),
        "plain": Command("exit 1"),
    }
    done = run({"passed.xml": PASSED, "failed.xml": FAILED}, commands=commands)
    found = problems(done)
    assert found.pop("cut").startswith("r.xml cannot be read as JUnit XML")
    assert found == {
        "no file": "r.xml was not written",
        "killed": "r.xml was not written",
        "gate": "exit 1, although no case in r.xml failed",
        "wrong device": "the output does not match `npu`",
    }
    assert done.result("explained").message == "exit 1, with failed cases in its JUnit file"


def test_a_missing_file_is_no_problem_once_a_retry_has_written_it(run):
    commands = {
        "flaky": Command("test -e once || { touch once; exit 1; }; cp passed.xml r.xml", junit="r.xml"),
        "never": Command("exit 1", junit="n.xml"),
        "copies": Command("mkdir -p out; cp -p failed.xml out; exit 1", junit="out/*.xml"),
    }
    done = run({"passed.xml": PASSED, "failed.xml": FAILED}, commands=commands, retries=1)
    assert [problem.message for problem in done.all(Problem)] == [
        "the command `never`: n.xml was not written"
    ]


def test_a_glob_takes_only_the_files_that_the_command_wrote(run):
    write = "mkdir out/deep; cp passed.xml out/a.xml; cp failed.xml out/deep/b.xml; ln -s a.xml out/link.xml"
    commands = {
        "many": Command(write, junit="out/**/*.xml"),
        "stale": Command("chmod -R u+w out", junit="out/**/*.xml"),
        "again": Command("cp passed.xml out/a.xml", junit="out/*.xml"),
        "nothing": Command("true", junit="absent/*.xml"),
        "brackets": Command("cp passed.xml 'r[1].xml'", junit="r[1].xml"),
    }
    done = run({"passed.xml": PASSED, "failed.xml": FAILED, "out/old.xml": FAILED}, commands=commands)
    assert {test: outcome for test, outcome in done.outcomes.items() if "::" in test} == {
        "many::k::a": "passed",
        "many::k::a#2": "failed",
        "again::k::a": "passed",
        "brackets::k::a": "passed",
    }
    assert set(problems(done)) == {"stale", "nothing"}
    assert (done.source / "out/old.xml").exists()


def test_a_failed_command_counts_the_files_of_its_glob_and_ids_lose_their_addresses(run):
    files = {"failed.xml": FAILED.replace('"a"', '"a[&lt;function f at 0x7f3a1c2b4e50&gt;]"')}
    command = Command("mkdir r; cp failed.xml r/a.xml; cp failed.xml r/b.xml; exit 1", junit="r/*.xml")
    done = run(files, commands={"c": command})
    assert done.result("c").message == "exit 1, with failed cases in its 2 JUnit file(s)"
    assert list(done.outcomes) == ["c::k::a[<function f>]", "c::k::a[<function f>]#2", "c"]


def test_a_command_whose_cases_never_started_has_not_run(run):
    files = {"error.xml": FAILED.replace("<failure/>", '<error message="collection failure"/>')}
    done = run(files, commands={"c": Command("cp error.xml r.xml; exit 2", junit="r.xml")})
    assert [done.result(test).ran for test in done.outcomes] == [False, False]
