"""Decides which of the host's environment variables reach a job or a build."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import unquote

from nightrig.cache import pipsettings
from nightrig.values.host import Host

NEVER = (
    # The store's credentials.
    "AWS_*",
    "MINIO_*",
    "OBS_*",
    "S3_*",
    "BOTO_*",
    # With these a test could write the CI job's outputs and summary, or take its identity.
    "ACTIONS_*",
    "GITHUB_ACTIONS",
    "GITHUB_ENV",
    "GITHUB_OUTPUT",
    "GITHUB_PATH",
    "GITHUB_STATE",
    "GITHUB_STEP_SUMMARY",
    # The runtime sets these itself.
    "HOME",
    "PATH",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHOME",
    "PYTHONPYCACHEPREFIX",
    "VIRTUAL_ENV",
)
ONLY_BY_NAME = (
    *("CI", "CI_*", "GH_*", "GITHUB_*", "RUNNER_*", "DOCKER_*", "KUBE*", "SSH_*", "NIGHTRIG_*"),
    *("BASH_*", "CONDA_*", "LD_*", "PIP_*", "PYTEST_*", "PYTHON*", "UV_*", "XDG_*", "PWD", "TMPDIR"),
)
"""A glob such as `*` does not match these. They control our own tools, or describe our CI job."""

CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")

_TOKEN_NAME = re.compile(
    r"((TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY)S?|_(KEY|PAT|AUTH|PASS|PWD))(_|\d|$)"
    r"(?!(.*_)?(PATH|FILE|DIR|HOME|SOCK)$)",
    re.IGNORECASE,
)
_SHORTEST_TOKEN = 8  # A switch such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1 must not mask every 1.
_URL_PASSWORD = re.compile(r"\w+://[^:/@]*:([^/]+)@")
_PROXY_PASSWORD = re.compile(r"(?:\w+://)?+[^:/@]*:(.+)@")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_proxy(name: str) -> bool:
    return name.lower().endswith("_proxy")


def _selected(patterns: tuple[str, ...]) -> dict[str, str]:
    """Returns the matching variables. A pattern such as `PYTEST_*` also reaches those in ONLY_BY_NAME."""
    deliberate = [pattern for pattern in patterns if _matches(pattern, ONLY_BY_NAME)]
    return {
        name: value
        for name, value in os.environ.items()
        if _matches(name, deliberate if _matches(name, ONLY_BY_NAME) else patterns)
        and not _matches(name, NEVER)
    }


def inherited(host: Host) -> dict[str, str]:
    """Returns the variables that a job gets. No pattern gives it an address of `notify`."""
    selected, addresses = _selected(host.forward + host.secrets), host.notify_variables
    return {name: value for name, value in selected.items() if name not in addresses}


def refused(host: Host) -> list[str]:
    """Returns the entries of `forward` and `secrets` that have no effect."""
    never = (*NEVER, *host.notify_variables)
    return [pattern for pattern in host.forward + host.secrets if _matches(pattern, never)]


def secret_values(host: Host) -> dict[str, str]:
    """Returns each text to mask in a job's output, by the name of the variable that it comes from."""
    values = _selected(host.secrets)
    for name, value in inherited(host).items():
        if _TOKEN_NAME.search(name) and len(value) >= _SHORTEST_TOKEN:
            values[name] = value
        if password := (_PROXY_PASSWORD if _is_proxy(name) else _URL_PASSWORD).match(value):
            values |= {f"{name}.quoted": password[1], f"{name}.password": unquote(password[1])}
    return {name: value for name, value in values.items() if value}


def proxies(host: Host) -> dict[str, str]:
    return {name: value for name, value in inherited(host).items() if _is_proxy(name)}


def network(host: Host, ca_bundle: str) -> dict[str, str]:
    """Returns the index, proxy and certificate settings. `ca_bundle` is the path that the job sees."""
    trust = dict.fromkeys(CA_VARIABLES, ca_bundle) if ca_bundle else {}
    return {**pipsettings.index_environment(host), **trust, **proxies(host)}


def for_build(host: Host, ca_bundle: str) -> dict[str, str]:
    """Returns a build's variables. It has no chip, so torch must not load the backend."""
    return {"LANG": "C.UTF-8", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", **network(host, ca_bundle)}


def of_this_machine() -> dict[str, str]:
    """Returns the variables that a process needs to use the host's own programs and drivers."""
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ}
    return {"PATH": os.environ.get("PATH", os.defpath), **kept}


def ca_bundle(host: Host) -> str:
    """Returns the path of the host's CA bundle, or "" if it has none or only a folder of certificates."""
    path = pipsettings.ca_bundle(host)
    return os.path.abspath(path) if os.path.isfile(path) else ""
