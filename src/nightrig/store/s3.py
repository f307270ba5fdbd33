"""S3 and compatible stores. This is the only module that imports boto3."""

import contextlib
import functools
import io
import secrets
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import urlsplit

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.retry import with_backoff
from nightrig.store.base import (
    CHUNK_BYTES,
    ObjectStream,
    Store,
    StoredObject,
    checked,
    content_type,
    folder_prefix,
)
from nightrig.values.host import S3

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")

TIMEOUT_SECONDS = 10
"""How long a request waits for the next byte from the server."""
RECHECK_SECONDS = 2
"""The same, for a server that has already let a request time out."""

_silent_endpoints: set[str] = set()
"""The servers whose last request timed out. All stores of this process share the knowledge."""

_TRANSFER = TransferConfig(multipart_threshold=16 << 20, multipart_chunksize=16 << 20, max_concurrency=4)
_NO_ANSWER = (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError, exceptions.ConnectionClosedError)
_FOLDER = StoredObject(0, 0, "")
_REWRITTEN = (".html", "latest.json")
"""These files change at a fixed address, so a browser must not show them from its cache."""
_FIXES = {
    "NoSuchBucket": "create the bucket, or correct its name",
    "AccessDenied": "allow these keys to get, put and list objects under this prefix; `clean` also deletes",
    "403": "check the keys, and that they may get and list objects under this prefix",
    "ExpiredToken": "the temporary keys have expired: get new ones that last as long as the run",
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID, and AWS_ENDPOINT_URL if the store is not AWS",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY",
    "VirtualHostDomainRequired": "set `s3: {addressing_style: virtual}` in nightrig.yaml",
    "NoCredentialsError": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
}


class S3Store(Store):
    def __init__(self, client: "S3Client", settings: S3, bucket: str, prefix: str) -> None:
        self._settings = settings
        self._client = client
        self._bucket = bucket
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.url = f"s3://{bucket}/{self._prefix}".rstrip("/")

    @classmethod
    def open(cls, location: str, settings: S3) -> "S3Store":
        """Returns the store at `bucket/prefix`. It sends no request yet."""
        bucket, _, prefix = location.partition("/")
        if not bucket:
            raise ConfigError(f"s3://{location} names no bucket: write s3://bucket/prefix")
        try:
            client = _connect(settings)
            server = urlsplit(client.meta.endpoint_url).hostname or ""
            if settings.addressing_style == "auto" and server.endswith(".myhuaweicloud.com"):
                settings = S3(settings.endpoint, settings.region, "virtual")
                client = _connect(settings)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise ConfigError(f"the settings for s3://{location} are wrong: {error}") from None
        return cls(client, settings, bucket, prefix)

    def at(self, prefix: str) -> Store:
        return S3Store(self._client, self._settings, self._bucket, self._prefix + checked(prefix))

    def objects(self, prefix: str = "") -> dict[str, StoredObject]:
        return {key: each for key, each in self._list(prefix).items() if key and not key.endswith("/")}

    def folders(self) -> list[str]:
        return sorted(key[:-1] for key in self._list("", Delimiter="/") if key.endswith("/"))

    def _list(self, prefix: str, **options: Any) -> dict[str, StoredObject]:
        """Lists with version 1 of ListObjects, in which the last key tells where the next page starts.

        Version 2 needs a token from the server, and Huawei OBS has been seen to leave it out.
        """
        start = self._prefix + folder_prefix(prefix)
        list_page = functools.partial(self._client.list_objects, Bucket=self._bucket, Prefix=start, **options)
        keys: dict[str, StoredObject] = {}
        markers = [""]
        while True:
            page = self._call(functools.partial(list_page, Marker=markers[-1]))
            found = [item["Key"] for item in page.get("Contents", [])]
            if folders := [item["Prefix"] for item in page.get("CommonPrefixes", [])]:
                found = sorted(found + folders)
            keys |= dict.fromkeys(folders, _FOLDER)
            for item in page.get("Contents", []):
                modified = item["LastModified"].timestamp() if "LastModified" in item else 0
                keys[item["Key"]] = StoredObject(item.get("Size", 0), modified, item.get("ETag", ""))
            if not page.get("IsTruncated"):
                return {key.removeprefix(self._prefix): keys[key] for key in sorted(keys)}
            marker = found[-1] if found and not folders else page.get("NextMarker") or max(found, default="")
            if marker in markers:
                raise InfrastructureError(
                    f"the store {self.url} ended its list of {start or 'all objects'} after {len(keys):,} "
                    "keys, and does not give the rest. Check any proxy between this host and the store"
                )
            markers.append(marker)

    def exists(self, key: str) -> bool:
        return self._found(lambda: self._client.head_object(Bucket=self._bucket, Key=self._key(key)))

    def check(self) -> None:
        """Writes an object, since some stores answer HeadBucket and then refuse writes. Deleting may fail."""
        key = f".check-{secrets.token_hex(6)}"
        self.put(key, b"")
        with contextlib.suppress(exceptions.ClientError, exceptions.BotoCoreError):
            self._client.delete_object(Bucket=self._bucket, Key=self._key(key))

    def read_into(self, key: str, file: IO[bytes]) -> bool:
        def fetch() -> None:
            file.seek(0)
            file.truncate()
            body = self._client.get_object(Bucket=self._bucket, Key=self._key(key))["Body"]
            file.writelines(body.iter_chunks(CHUNK_BYTES))

        return self._found(fetch)

    def stream(self, key: str) -> ObjectStream | None:
        answers = []
        if not self._found(
            lambda: answers.append(self._client.get_object(Bucket=self._bucket, Key=self._key(key)))
        ):
            return None

        def chunks() -> Iterator[bytes]:
            try:
                with contextlib.closing(answers[0]["Body"]) as body:
                    yield from body.iter_chunks(CHUNK_BYTES)
            except exceptions.BotoCoreError as error:
                raise InfrastructureError(f"the store {self.url} failed: {error}") from None

        return ObjectStream(answers[0]["ContentLength"], chunks())

    def delete(self, key: str) -> None:
        """A request to delete several objects is not used: it needs a checksum that some servers refuse."""
        self._found(lambda: self._client.delete_object(Bucket=self._bucket, Key=self._key(key)))

    def write_from(self, key: str, file: IO[bytes]) -> None:
        extra = {"ContentType": content_type(key)}
        if key.endswith(_REWRITTEN):
            extra["CacheControl"] = "no-cache"

        def send() -> None:
            file.seek(0)
            kept = cast(IO[bytes], _KeptOpen(file))
            self._client.upload_fileobj(kept, self._bucket, self._key(key), extra, Config=_TRANSFER)

        self._call(send)

    def create(self, key: str, data: bytes) -> bool:
        """Uses a conditional write. The reads before and after it cover servers that have none."""
        put = functools.partial(
            self._client.put_object,
            Bucket=self._bucket,
            Key=self._key(key),
            Body=data,
            ContentType=content_type(key),
        )

        def send() -> None:
            try:
                put(IfNoneMatch="*")
            except exceptions.ClientError as error:
                if _code(error) == "NotImplemented":
                    put()
                elif _code(error) != "PreconditionFailed":
                    raise

        if not self.exists(key):
            self._call(send)
        return self.get(key) == data

    def _key(self, key: str) -> str:
        return self._prefix + checked(key)

    def _found(self, action: Callable[[], object]) -> bool:
        """Sends a request about one object. Returns False if the object does not exist."""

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
        """Sends a request, with retries.

        After a timeout, later calls first test the server with one short request. So a frozen server costs
        the full waiting time only once, and a server that has recovered is used again at once.
        """
        endpoint = self._client.meta.endpoint_url
        try:
            if endpoint in _silent_endpoints:
                with contextlib.suppress(exceptions.ClientError):  # A refusal is an answer too.
                    _connect(self._settings, RECHECK_SECONDS).head_bucket(Bucket=self._bucket)
                _silent_endpoints.discard(endpoint)
            return with_backoff(action, _transient)
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            if isinstance(error, _NO_ANSWER):
                _silent_endpoints.add(endpoint)
            fix = _FIXES.get(_code(error), f"check that {endpoint} is the right address, and that it is up")
            raise InfrastructureError(f"the store {self.url} failed: {error}; {fix}") from None


class _KeptOpen(io.BufferedIOBase):
    """Keeps a file open for a retry, although boto3 closes what it has sent."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int | None = -1) -> bytes:
        return self._file.read(-1 if size is None else size)

    def readable(self) -> bool:
        return True


def _connect(settings: S3, timeout: float = 0) -> "S3Client":
    return boto3.Session().client(
        "s3",
        endpoint_url=settings.endpoint or None,
        region_name=settings.region or None,
        config=Config(
            signature_version="s3v4",
            s3={"addressing_style": settings.addressing_style},
            connect_timeout=timeout or TIMEOUT_SECONDS,
            read_timeout=timeout or TIMEOUT_SECONDS,
            retries={"total_max_attempts": 1, "mode": "standard"},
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
        codes = ("RequestTimeout", "NoSuchUpload", "ConditionalRequestConflict")
        return status >= 500 or status == 429 or _code(error) in codes
    broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    return isinstance(error, broken) and not isinstance(error, exceptions.SSLError)
