"""A user's project in a folder, and the real command run on it."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import yaml


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out.startswith("{"), self
        return json.loads(self.out)

    @property
    def job(self):
        (job,) = self.json["jobs"]
        return job

    def __repr__(self):
        return f"exit {self.code}\n--- stdout\n{self.out[-3000:]}\n--- stderr\n{self.err[-6000:]}"


def outcomes(job):
    return {test["id"]: test["outcome"] for test in job["tests"]}


class Folder:
    """Its jobs see only the wheelhouses that the test names, and the indexes that the test serves."""

    def __init__(self, path, *wheelhouses):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.explains = False  # Explaining reruns each failure several times.
        self.host = {"wheelhouses": [str(folder) for folder in wheelhouses]}
        self.host["max_nightly_days"] = 100_000  # The tests' nightlies have fixed dates.
        self.env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
        self.settings()

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(
            textwrap.dedent(text) if isinstance(text, str) else yaml.safe_dump(text, sort_keys=False)
        )
        return file

    def settings(self, **host):
        self.host |= host
        self.write("nightrig.yaml", self.host)

    def in_containers(self, base_image):
        self.settings(network="host", base_images={"cpu": base_image, "sim": base_image})

    def suite(self, name, files, **settings):
        """`files` is the text of test_suite.py, or a mapping of names to texts."""
        for file, text in ({"test_suite.py": files} if isinstance(files, str) else files).items():
            self.write(f"suites/{name}/{file}", text)
        runner = {} if settings.keys() & {"unittest", "commands"} else {"pytest": []}
        self.write(f"pipelines/{name}.yaml", {"source": {"path": f"suites/{name}"}, **runner, **settings})

    def matrix(self, *suites, device="cpu", torch="none", indexes=None, **axes):
        closed = "http://127.0.0.1:9/"
        grid = {device: {"torch": torch, "suite": list(suites), **axes}}
        self.write(
            "matrix.yaml",
            {"matrix": grid, "indexes": {"nightly": closed, "release": closed, **(indexes or {})}},
        )

    def environment(self):
        return os.environ | self.env

    def start(self, *words, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.path} | options
        if words[:1] == ("run",) and not (self.explains or "--explain" in words):
            words = (*words, "--explain", "0")
        command = [sys.executable, "-m", "nightrig", *map(str, words)]
        everything = self.environment() | (env or {})
        return subprocess.Popen(command, env=everything, stdin=subprocess.DEVNULL, text=True, **options)

    def nightrig(self, *words, **options):
        return finish(self.start(*words, **options))

    def shell(self, script):
        """Commands as the manual shows them, on a host with no engine."""
        env = self.environment() | {"DOCKER_HOST": f"unix://{self.path}/none.sock"}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return finish(subprocess.Popen(["bash", "-exc", script], cwd=self.path, env=env, text=True, **pipes))

    def run(self, *words, runtime="local", **options):
        return self.nightrig("run", "--runtime", runtime, "--json", *words, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    assert "a bug in nightrig" not in (err or ""), err
    return Finished(process.returncode, out, err)
