"""What needs no cluster: names, and the two ends of the output's stream."""

import contextlib
import http.server
import io
import json
import re
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.runtime.kubernetes import manifests, sidecar
from nightrig.runtime.kubernetes.api import ClusterApi
from nightrig.runtime.kubernetes.transfer import OutputCopy
from nightrig.values.host import Kubernetes

quick = settings(derandomize=True, deadline=None, max_examples=60)
NAMES = ["events.jsonl", "output.log", "crashes/1/core.zst", "artifacts/a b", "artifacts/\udcff\n"]


def sent(outbox, have):
    finished, stream = threading.Event(), io.TextIOWrapper(io.BytesIO())
    finished.set()
    with contextlib.redirect_stdout(stream):
        sidecar.OutputSender(outbox, have).follow(finished)
    return stream.buffer.getvalue()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@quick
@given(
    st.dictionaries(st.sampled_from(NAMES), st.binary(max_size=40)),
    st.lists(st.integers(0, 300), max_size=4),
    st.integers(1, 50),
)
def test_the_copy_is_exact_wherever_connections_break(files, breaks, step):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sidecar, "CHUNK", 16)
        pod, here = Path(name, "pod"), Path(name, "here")
        for path, data in {**{pod / k: v for k, v in files.items()}, here / "crashes/dropped": b"x"}.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        for cut in [*breaks, None]:
            copy = OutputCopy(here)
            stream = sent(pod, copy.sizes())[:cut]
            words = [word for at in range(0, len(stream), step) for word in copy.feed(stream[at : at + step])]
        assert words[-1] == "done"
        assert contents(here) == contents(pod)


@pytest.mark.parametrize(
    "message",
    [
        ["data", "../begin.json", 0, 0],
        ["data", "crashes/../../begin.json", 0, 0],
        ["data", "kubernetes-job", 0, 0],
        ["data", "", 0, 0],
        ["data", "output.log", 10**15, 0],
        ["data", "output.log", 0, 10**15],
        ["gone", "../begin.json"],
        {"not": "a message"},
    ],
    ids=str,
)
def test_a_pod_writes_only_its_own_output(tmp_path, message):
    (tmp_path / "begin.json").write_text("ours")
    with pytest.raises(InfrastructureError, match="not its output"):
        list(OutputCopy(tmp_path / "out").feed(json.dumps(message).encode() + b"\n"))
    assert (tmp_path / "begin.json").read_text() == "ours"


@quick
@given(st.text(min_size=1) | st.text("aZ09._-+", min_size=1, max_size=200))
def test_any_id_gives_a_valid_name_and_a_label_of_its_own(text):
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,55}[a-z0-9]", manifests.new_name(text))
    assert re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?", manifests.label(text))
    assert manifests.label(text) != manifests.label(text + "+")


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[kubernetes\]"):
        ClusterApi(Kubernetes())


@pytest.mark.parametrize("text", [None, "", "just words", "a: [", "contexts: []", "- a"])
def test_an_unusable_kubeconfig_is_named(tmp_path, monkeypatch, text):
    file = tmp_path / "config"
    if text is not None:
        file.write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(file))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ConfigError, match=re.escape(str(file))):
        ClusterApi(Kubernetes())


def test_the_sidecar_sends_artifacts_that_a_test_made_unreadable(tmp_path):
    file = tmp_path / "pod/artifacts/closed/file"
    file.parent.mkdir(parents=True)
    file.write_text("kept")
    file.chmod(0)
    file.parent.chmod(0)
    list(OutputCopy(tmp_path / "here").feed(sent(tmp_path / "pod", {})))
    assert (tmp_path / "here/artifacts/closed/file").read_text() == "kept"
    assert [path.stat().st_mode & 0o777 for path in (file.parent, file)] == [0o700, 0o700]


def test_a_request_that_is_denied_once_is_made_again(tmp_path, monkeypatch):
    answers = [403, 401, 200]

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answers.pop(0))
            self.end_headers()
            self.wfile.write(b'{"kind": "Job"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "20")
        assert ClusterApi(Kubernetes()).job("a") == {"kind": "Job"}
        server.shutdown()
