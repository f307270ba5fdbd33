"""S3 and compatible stores. The only module that imports boto3."""

import contextlib
import io
import mimetypes
import secrets
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, TypeVar, cast
from urllib.parse import urlsplit

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.retry import with_backoff
from nightrig.store.base import Store, checked
from nightrig.values.host import S3

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")

_TRANSFER = TransferConfig(multipart_threshold=16 << 20, multipart_chunksize=16 << 20, max_concurrency=4)
_TEXT = (".log", ".jsonl", ".txt", ".md")
_FIXES = {
    "NoSuchBucket": "create the bucket, or correct its name",
    "AccessDenied": "allow these keys to get, put and list objects under this prefix",
    "403": "check the keys, and that they may get and list objects under this prefix",
    "ExpiredToken": "the temporary keys ran out: get new ones, that last as long as the run",
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID, and AWS_ENDPOINT_URL if the store is not AWS",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY",
    "VirtualHostDomainRequired": "set `s3: {addressing_style: virtual}` in nightrig.yaml",
    "NoCredentialsError": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
}


class S3Store(Store):
    def __init__(self, client: "S3Client", bucket: str, prefix: str) -> None:
        self._client = client
        self._bucket = bucket
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.url = f"s3://{bucket}/{self._prefix}".rstrip("/")

    @classmethod
    def open(cls, location: str, settings: S3) -> "S3Store":
        bucket, _, prefix = location.partition("/")
        if not bucket:
            raise ConfigError(f"s3://{location} names no bucket: write s3://bucket/prefix")
        try:
            client = _connect(settings)
            server = urlsplit(client.meta.endpoint_url).hostname or ""
            if settings.addressing_style == "auto" and server.endswith(".myhuaweicloud.com"):
                client = _connect(S3(settings.endpoint, settings.region, "virtual"))
        except (exceptions.BotoCoreError, ValueError) as error:
            raise ConfigError(f"the settings for s3://{location} are wrong: {error}") from None
        return cls(client, bucket, prefix)

    def at(self, prefix: str) -> Store:
        return S3Store(self._client, self._bucket, self._prefix + checked(prefix))

    def keys(self, prefix: str = "") -> list[str]:
        start = self._prefix + f"{checked(prefix)}/".lstrip("/")

        def listed() -> list[str]:
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=start)
            return [item["Key"] for page in pages for item in page.get("Contents", [])]

        return sorted(key.removeprefix(self._prefix) for key in self._call(listed) if not key.endswith("/"))

    def exists(self, key: str) -> bool:
        return self._found(lambda: self._client.head_object(Bucket=self._bucket, Key=self._key(key)))

    def check(self) -> None:
        """Some stores answer HeadBucket and then refuse writes. The right to delete is not required."""
        key = f".check-{secrets.token_hex(6)}"
        self.put(key, b"")
        with contextlib.suppress(exceptions.ClientError, exceptions.BotoCoreError):
            self._client.delete_object(Bucket=self._bucket, Key=self._key(key))

    def read_into(self, key: str, file: IO[bytes]) -> bool:
        def fetch() -> None:
            file.seek(0)
            file.truncate()
            body = self._client.get_object(Bucket=self._bucket, Key=self._key(key))["Body"]
            file.writelines(body.iter_chunks(1 << 20))

        return self._found(fetch)

    def write_from(self, key: str, file: IO[bytes]) -> None:
        kind = "text/plain; charset=utf-8" if key.endswith(_TEXT) else mimetypes.guess_type(key)[0]
        if key.startswith("jobs/") and not key.endswith((*_TEXT, ".json")):
            kind = None  # What a job wrote is offered for download, never run as a page.
        extra = {"ContentType": kind or "application/octet-stream"}

        def send() -> None:
            file.seek(0)
            kept = cast(IO[bytes], _KeptOpen(file))
            self._client.upload_fileobj(kept, self._bucket, self._key(key), extra, Config=_TRANSFER)

        self._call(send)

    def _key(self, key: str) -> str:
        return self._prefix + checked(key)

    def _found(self, action: Callable[[], object]) -> bool:
        def attempt() -> bool:
            try:
                action()
            except exceptions.ClientError as error:
                if _code(error) in ("404", "NoSuchKey"):
                    return False
                raise
            return True

        return self._call(attempt)

    def _call(self, action: Callable[[], T]) -> T:
        try:
            return with_backoff(action, _transient)
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            fix = _FIXES.get(_code(error), f"check that {self._client.meta.endpoint_url} is right and is up")
            raise InfrastructureError(f"the store {self.url} failed: {error}; {fix}") from None


class _KeptOpen(io.BufferedIOBase):
    """boto3 closes a file that it has sent, and a retry needs it again."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int | None = -1) -> bytes:
        return self._file.read(-1 if size is None else size)

    def readable(self) -> bool:
        return True


def _connect(settings: S3) -> "S3Client":
    return boto3.Session().client(
        "s3",
        endpoint_url=settings.endpoint or None,
        region_name=settings.region or None,
        config=Config(
            signature_version="s3v4",
            s3={"addressing_style": settings.addressing_style},
            connect_timeout=5,
            read_timeout=30,
            retries={"total_max_attempts": 2, "mode": "standard"},
            max_pool_connections=32,
            # Huawei OBS and others refuse the checksums that boto3 otherwise adds.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )


def _code(error: BaseException) -> str:
    if isinstance(error, exceptions.ClientError):
        return error.response.get("Error", {}).get("Code", "")
    return type(error).__name__


def _transient(error: BaseException) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 500 or status == 429 or _code(error) in ("RequestTimeout", "NoSuchUpload")
    broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    return isinstance(error, broken) and not isinstance(error, exceptions.SSLError)
