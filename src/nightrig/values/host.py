"""This host's settings, from `nightrig.yaml`. They are never locked."""

from typing import Annotated, Literal

from nightrig.values.base import Bytes, Seconds, Value, doc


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
    namespace: str = ""
    context: str = ""
    service_account: str = ""
    image_pull_secrets: tuple[str, ...] = ()
    node_selector: dict[str, str] = {}
    tolerations: tuple[dict[str, str], ...] = ()
    schedule_timeout: Annotated[Seconds, doc("How long a pod may wait for a node.")] = 3600


class Host(Value, frozen=True):
    network: Annotated[str, doc("The engine's network, for builds and containers.")] = ""
    ca_bundle: Annotated[str, doc("Certificates to trust, on the host and in jobs.")] = ""
    base_images: Annotated[dict[str, str], doc("Replaces a device profile's base image.")] = {}
    registry: Annotated[str, doc("A repository that shares built images between hosts.")] = ""
    store: Annotated[str, doc("s3://bucket/prefix, or a folder.")] = ""
    s3: S3 = S3()
    keep_wheels: Annotated[bool, doc("Keep nightly and self-built wheels in the store.")] = False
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
    shm_size: Bytes = 2 << 30
    memory: Annotated[Bytes, doc("A container's memory limit; 0 is none.")] = 0
    cores: Cores = Cores()
    kubernetes: Kubernetes = Kubernetes()
