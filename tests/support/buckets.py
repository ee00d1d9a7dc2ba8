"""A bucket on moto's S3 server, with a client and the variables that lead to it."""

import subprocess
import sys
from contextlib import contextmanager

import boto3

from serve_app.launch.cluster import free_port
from tests.support.servers import Watched, end, wait_until


@contextmanager
def bucket(name):
    port = free_port()
    moto = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], stderr=subprocess.DEVNULL
    )
    try:
        (watched := Watched()).connect(port)
        wait_until(lambda: watched.get("/") is not None)
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        s3 = boto3.client("s3", "us-east-1", endpoint_url=watched.url, **keys)
        s3.create_bucket(Bucket=name)
        environment = {key.upper(): value for key, value in keys.items()}
        yield (
            s3,
            environment
            | {
                "AWS_ENDPOINT_URL": watched.url,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            },
        )
    finally:
        end(moto)
