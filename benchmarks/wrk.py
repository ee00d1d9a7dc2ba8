"""Loads a server on loopback with wrk."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = Path(__file__).with_name("wrk.lua")
_LONGEST_DRAIN_SECONDS = 120
_BOUNDARY = os.urandom(12).hex()

JPEG = "image/jpeg"
FORM = f"multipart/form-data; boundary={_BOUNDARY}"


@dataclass(frozen=True)
class Load:
    rate: float
    """Requests per second."""
    median_ms: float
    requests: int


def as_form(images: Sequence[bytes]) -> bytes:
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="images"; filename="a.jpg"\r\n'
    head += f"Content-Type: {JPEG}\r\n\r\n"
    return b"".join(head.encode() + image + b"\r\n" for image in images) + f"--{_BOUNDARY}--\r\n".encode()


def load(
    url: str, paths: Sequence[str], bodies: Sequence[bytes], clients: int, seconds: float, kind: str = JPEG
) -> Load:
    """Posts each body to each path in turn. A single failed request voids the run."""
    if not shutil.which("wrk"):
        sys.exit("The benchmarks need wrk: apt install wrk, or brew install wrk.")
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, str(number)) for number in range(len(bodies))]
        for file, body in zip(files, bodies, strict=True):
            file.write_bytes(body)
        longest = f"{round(seconds) + _LONGEST_DRAIN_SECONDS}s"
        command = ["wrk", "-t1", f"-c{clients}", "-d", longest, "--timeout", "60s", "-s", _SCRIPT, url, "--"]
        command += [seconds, clients, kind, ",".join(paths), *files]
        ran = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"wrk failed on {url}: {ran.stderr.strip()}")
    summary = json.loads(ran.stdout.splitlines()[-1])
    if summary["failed"] or not summary["seconds"]:
        sys.exit(f"Requests to {url}{paths[0]} failed or got no reply: {summary}")
    return Load(summary["requests"] / summary["seconds"], summary["median_ms"], summary["requests"])
