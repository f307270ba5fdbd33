"""Real servers on loopback. A missing program skips a test on a laptop and fails it in CI."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest


def missing(what):
    message = f"{what} is missing: see scripts/services"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def need(program):
    return shutil.which(program) or missing(program)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    """The first true value of `condition()`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


class Minio:
    bucket = "nightrig"

    def __init__(self, folder):
        import boto3
        from botocore.config import Config

        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testkey",
            "AWS_SECRET_ACCESS_KEY": "testsecret123",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id="testkey",
            aws_secret_access_key="testsecret123",
            region_name="us-east-1",
            config=Config(signature_version="s3v4", s3={"addressing_style": "path"}),
        )
        self.process = None
        self.start()
        self.client.create_bucket(Bucket=self.bucket)

    def start(self):
        if self.process:
            return
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        keys = {"MINIO_ROOT_USER": "testkey", "MINIO_ROOT_PASSWORD": "testsecret123"}
        self.process = subprocess.Popen(
            [need("minio"), "server", self.folder / "data", "--address", self.address, "--quiet"],
            env={"HOME": str(self.folder), "PATH": os.environ["PATH"], **quiet, **keys},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(lambda: answers(f"{self.url}/minio/health/cluster"))

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def read(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]
