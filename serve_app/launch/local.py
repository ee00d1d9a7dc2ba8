"""`serve_models`: a server of one's own, for the length of a `with` block."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deployments.contract.access import API_KEY_VARIABLE
from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions, parse_options, validated
from deployments.machine.lifeline import python_command
from serve_app.client import Client
from serve_app.launch.access import read_keys
from serve_app.launch.checks import APP_NAME, Launch
from serve_app.launch.cluster import free_port
from serve_app.launch.config_file import read_config

_STOP_SECONDS = 30


@contextmanager
def serve_models(
    models: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Iterator[Client]:
    """Serves a models folder, and gives a client once every model is serving or has failed.

    `options` are the flags of `tagserve run`, spelled with underscores. HTTP takes a free port, and gRPC
    and Ray's dashboard are off unless asked for. The server is a child process, so Ray and TensorFlow stay
    out of this one.
    """
    flags = [*ServerOptions.model_fields, *Launch.model_fields]
    given = read_config(os.fspath(config), flags)[0] if config else {}
    given |= options | ({} if models is None else {"models": models})
    wanted = {name: given.pop(name) for name in Launch.model_fields if name in given}
    # On a cluster it takes a name of its own, so that several can run at once.
    name = f"{APP_NAME}-{os.urandom(4).hex()}" if wanted.get("address") else APP_NAME
    launch = validated(Launch, {"name": name, "dashboard": "dashboard_port" in wanted} | wanted)
    parsed = parse_options({"http_port": free_port(), "grpc_port": 0} | given)
    command, environment = python_command(
        "serve_app.launch.child", parsed.model_dump_json(), launch.model_dump_json()
    )
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,  # a Ctrl-C is for the caller, who may want to go on
        ) as process,
    ):
        assert process.stdin and process.stdout
        try:
            if not (line := process.stdout.readline()):
                log.seek(0)
                last = log.read().decode(errors="replace")[-2000:]
                raise TagserveError("unavailable", f"The server ended while it started:\n{last}")
            if error := json.loads(line).get("error"):
                raise TagserveError(error["code"], error["message"])
            keys = read_keys(parsed.api_key_file, API_KEY_VARIABLE)
            with Client(parsed.url, api_key=next(iter(keys), None), ca_file=parsed.tls_cert) as client:
                yield client
        finally:
            process.terminate()
            try:
                process.wait(parsed.timeout + _STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
