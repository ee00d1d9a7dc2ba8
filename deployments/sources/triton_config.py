"""Reads the labels and the version policy in a Triton `config.pbtxt`."""

import re
from dataclasses import dataclass
from itertools import pairwise

from deployments.contract.errors import listing

TRITON_CONFIG = "config.pbtxt"

_TOKEN = re.compile(r"""#[^\n]*|"[^"\n]*"|'[^'\n]*'|[\w.-]+|[\[\]{}<>]""")
# Keys that need no warning, because the model's own files say the same.
_REDUNDANT = {"name", "platform", "backend", "input", "output", "default_model_filename"}


@dataclass(frozen=True)
class TritonConfig:
    serve: str | list[str] | None
    """The version policy, in the form of the setting `versions.serve`."""
    labels_file: str | None
    warnings: tuple[str, ...]


def read_triton_config(data: bytes) -> TritonConfig:
    """Divides the text by its keys, because protobuf's parser fails on an unknown `input [ {...} ]`."""
    fields: dict[str, list[str]] = {}
    depth, current = 0, list[str]()
    for token in _TOKEN.findall(data.decode("utf-8-sig", "replace")):
        if token in ("[", "]", "{", "}", "<", ">"):
            depth += 1 if token in "[{<" else -1
        elif depth == 0 and re.fullmatch(r"(?!true$|false$)[a-z_]+", token):
            current = fields.setdefault(token, [])
        elif not token.startswith("#"):
            current.append(token.strip("\"'"))
    if depth or not fields:
        return TritonConfig(
            None, None, (f"{TRITON_CONFIG} is not read: it is damaged, or not UTF-8. Save it again.",)
        )

    policy, outputs = fields.get("version_policy", []), fields.get("output", [])
    numbers = [each for each in policy if re.fullmatch("[0-9]{1,18}", each)]
    serve: str | list[str] | None = None
    if "all" in policy:
        serve = "all"
    elif "specific" in policy and numbers:
        serve = numbers
    elif "latest" in policy:
        serve = f"latest {max([1, *map(int, numbers)])}"
    labels = [name for key, name in pairwise(outputs) if key == "label_filename"]
    unread = fields.keys() - _REDUNDANT - ({"version_policy"} if serve else set())
    unread |= {key for key in ("reshape",) if key in fields.get("input", []) + outputs}
    unread |= {"a second label_filename"} if len(labels) > 1 else set()
    warning = (
        f"Of {TRITON_CONFIG}, only the version policy and the labels are read, and not: "
        f"{listing(sorted(unread))}. Batches and replicas are set in model.yaml."
    )
    return TritonConfig(serve, labels[0] if labels else None, (warning,) if unread else ())
