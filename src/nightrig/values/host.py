"""Defines this host's settings, `nightrig.yaml`. They are never locked."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from nightrig.values.base import Bytes, Seconds, Value, doc

NOTIFY_VARIABLE = re.compile(r"^\s*\$(?P<whole>[A-Za-z_]\w*)\s*$|\$\{(?P<part>[A-Za-z_]\w*)\}")
"""Finds the variables in an address: `$NAME` as the whole of it, or `${NAME}` anywhere."""


class S3(Value, frozen=True):
    endpoint: Annotated[str, doc("Overrides boto3's own setting, AWS_ENDPOINT_URL.")] = ""
    region: str = ""
    addressing_style: Literal["auto", "path", "virtual"] = "auto"


class Cores(Value, frozen=True):
    keep: Annotated[Literal["signature", "all", "none"], doc("One for each signature, or all, or none.")] = (
        "signature"
    )
    budget: Annotated[Bytes, doc("For the compressed cores of one job.")] = 2 << 30
    with_secrets: Annotated[bool, doc("Keep cores of jobs that were given secrets.")] = False


class Kubernetes(Value, frozen=True):
    context: Annotated[str, doc("The kubeconfig's context; by default its current one.")] = ""
    namespace: Annotated[str, doc("Where Jobs are created; by default the context's.")] = ""
    service_account: Annotated[str, doc("The pods' account. Its token is never mounted.")] = ""
    image_pull_secrets: Annotated[tuple[str, ...], doc("Secrets with the registry's login.")] = ()
    node_selector: Annotated[dict[str, str], doc("Labels that a node must have.")] = {}
    tolerations: Annotated[tuple[dict[str, str], ...], doc("As in a pod's spec.")] = ()
    scheduler: Annotated[str, doc("The pods' schedulerName, such as volcano.")] = ""
    runtime_class: Annotated[str, doc("The pods' runtimeClassName, such as ascend.")] = ""
    annotations: Annotated[dict[str, str], doc("Annotations of the pods.")] = {}
    cpu: Annotated[str, doc("The CPU that a job requests, such as 8 or 500m.")] = "1"
    model_claim: Annotated[str, doc("A PersistentVolumeClaim that keeps downloaded models.")] = ""
    schedule_timeout: Annotated[
        Seconds, doc("How long a pod may wait for a node, other than behind the run's own pods.")
    ] = 3600
    orphan_timeout: Annotated[Seconds, doc("How long a pod goes on without word from nightrig.")] = 3600


class Host(Value, frozen=True):
    extends: Annotated[
        Literal["", "host", "none"], doc("In a project: start from this host's own nightrig.yaml, or do not.")
    ] = ""
    network: Annotated[str, doc("The engine's network, for builds and containers.")] = ""
    ca_bundle: Annotated[str, doc("Certificates to trust, on the host and in jobs.")] = ""
    base_images: Annotated[dict[str, str], doc("Replaces a device profile's base image.")] = {}
    registry: Annotated[str, doc("A repository that shares built images between hosts.")] = ""
    store: Annotated[str, doc("s3://bucket/prefix, or a folder.")] = ""
    s3: S3 = S3()
    site_url: Annotated[
        str,
        Meta(
            pattern=r"^(https?://[^\s@<>]{1,300})?$",
            description="The http(s) address at which readers open the store's root, for links in messages.",
        ),
    ] = ""
    notify: Annotated[
        tuple[str, ...],
        doc("Apprise URLs that are told what changed in a night. $NAME, or ${NAME} in a URL, is a variable."),
    ] = ()
    keep_wheels: Annotated[bool, doc("Keep nightly and self-built wheels in the store.")] = False
    max_nightly_days: Annotated[
        int, Meta(ge=0), doc("`torch: nightly` is an error if the newest one is older than this.")
    ] = 14
    wheelhouses: Annotated[tuple[str, ...], doc("Folders of wheels, looked at before any index.")] = ()
    mirrors: Annotated[dict[str, str], doc("URL prefixes, each with the one to fetch from instead.")] = {}
    mounts: Annotated[tuple[str, ...], doc("HOST[:CONTAINER][:ro|rw] for every container.")] = ()
    forward: Annotated[tuple[str, ...], doc("Variables, or globs, that jobs inherit.")] = (
        "*_PROXY",
        "*_proxy",
        "HF_*",
    )
    secrets: Annotated[tuple[str, ...], doc("Variables that jobs inherit, masked in all output.")] = ()
    model_cache: Annotated[str, doc("The folder that jobs share for downloaded models.")] = ""
    shm_size: Annotated[Bytes, doc("The size of a container's /dev/shm.")] = 2 << 30
    memory: Annotated[Bytes, doc("A container's memory limit; 0 is none.")] = 0
    cores: Cores = Cores()
    kubernetes: Kubernetes = Kubernetes()

    @property
    def notify_variables(self) -> set[str]:
        """Returns the names of the variables that hold the addresses of `notify`, or parts of them."""
        found = (each for entry in self.notify for each in NOTIFY_VARIABLE.finditer(entry))
        return {each["whole"] or each["part"] for each in found}
