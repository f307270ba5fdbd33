import json
import shutil
import subprocess

import pytest

from nightrig.values.suite import Timeouts
from support.agent import PYTHON
from support.faults import FAULTS, HANG_LIMIT, PLUGIN_MODULES


@pytest.mark.parametrize("name", FAULTS)
def test_fault(run, name):
    fault = FAULTS[name]
    done = run(
        fault.files,
        pytest=fault.arguments,
        env={"PYTEST_PLUGINS": ",".join(PLUGIN_MODULES[plugin] for plugin in fault.plugins)},
        retries=fault.retries,
        timeout=Timeouts(test=HANG_LIMIT) if fault.hangs else Timeouts(),
    )
    assert (done.outcomes, done.verdict) == (fault.outcomes, fault.verdict), done.log
    assert all(len(tries) == 1 for test, tries in done.tries.items() if fault.outcomes[test] != "flaky")
    for test, texts in fault.evidence.items():
        assert [text for text in texts if text not in done.text(test)] == []
    assert (done.out / "events.jsonl").stat().st_size < 200_000
    assert (done.out / "output.log").stat().st_size < 10_000_000


@pytest.mark.slow
def test_outside_corpus(attempt, shared):
    if subprocess.run([PYTHON, "-c", "import pytest; pytest.Subtests"], capture_output=True).returncode:
        pytest.skip("the corpus needs pytest 9")
    for expectation in sorted(shared.glob("faults/*/expected.json")):
        expected, name = json.loads(expectation.read_text()), expectation.parent.name
        job = attempt({}, timeout=Timeouts(test=HANG_LIMIT) if "hang" in name else Timeouts())
        shutil.copytree(expectation.parent, job.source, dirs_exist_ok=True)
        outcomes = job.run().outcomes
        assert (job.verdict, set(outcomes)) == (expected["verdict"], set(expected["tests"])), name
        for test, right in expected["tests"].items():
            assert outcomes[test] in ([right] if isinstance(right, str) else right), (name, test)
        for test, texts in expected.get("evidence", {}).items():
            assert all(text in job.text(test) for text in texts), (name, test)
