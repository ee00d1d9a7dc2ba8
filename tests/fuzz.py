"""Fuzzes every parser with atheris, guided by coverage: `make fuzz`. It takes libFuzzer's flags."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["deployments"]):
    from tests.support.parsers import PARSERS

TARGETS = list(PARSERS.values())


def one_input(data):
    """Its first byte picks the parser."""
    if data:
        TARGETS[data[0] % len(TARGETS)][0](data[1:])


if __name__ == "__main__":
    corpus = Path(tempfile.mkdtemp(prefix="tagserve-fuzz-"))
    for number, (_, samples) in enumerate(TARGETS):
        for index, sample in enumerate(samples):
            (corpus / f"{number}-{index}").write_bytes(bytes([number]) + sample)
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", str(corpus)], one_input)
    atheris.Fuzz()
