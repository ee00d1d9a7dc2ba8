"""Naming the models to serve one by one: in TensorFlow Serving's config file, or in a call."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format

from deployments.contract.errors import LoadError
from deployments.contract.protos import Message, tf_serving
from deployments.contract.text_file import decode_text

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


@dataclass(frozen=True)
class ModelConfig:
    tag: str
    base_path: str
    serve: str | tuple[int, ...] | None = None
    """Which versions to serve. It overrides the setting `versions.serve`, and has the same form."""
    version_labels: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Change:
    """A change that a caller asks of the Supervisor. Only one of the fields is set."""

    configs: tuple[ModelConfig, ...] | None = None
    """The models to serve, in place of all others."""
    load: str | None = None
    unload: str | None = None


def _read_file(path: str) -> bytes:
    return Path(path).read_bytes()


def read_text_message(
    path: str, message: Message, lenient: bool = False, read: Callable[[str], bytes] = _read_file
) -> Message:
    """Parses a file in protobuf's text format into `message`. `lenient` skips unknown fields."""
    name = os.path.basename(path)
    try:
        text = decode_text(read(path), name)
        return text_format.Parse(text, message, allow_unknown_field=lenient)
    except OSError as error:
        raise LoadError(f"{name} can't be read: {error.strerror}.") from None
    except (text_format.ParseError, RecursionError) as error:
        line = getattr(error, "GetLine", lambda: None)() or 1
        cause = str(error).split(" : ", 1)[-1].replace("tagserve.tf_serving.", "").rstrip(".")
        raise LoadError(
            f"{name}, line {line}: {cause[:300]}. It must be in protobuf's text format."
        ) from None


def read_config_file(path: str, read: Callable[[str], bytes] = _read_file) -> tuple[ModelConfig, ...]:
    message = read_text_message(path, tf_serving.ModelServerConfig(), read=read)
    try:
        return read_configs(message)
    except LoadError as error:
        raise LoadError(f"{os.path.basename(path)}: {error}") from None


def read_configs(message: Message) -> tuple[ModelConfig, ...]:
    if not message.HasField("model_config_list"):
        raise LoadError("There is no model_config_list. List the models in one.")
    configs: dict[str, ModelConfig] = {}
    for each in message.model_config_list.config:
        about = f"The model {each.name[:200]!r}"
        if not each.name or not each.name.isprintable() or "/" in each.name:
            raise LoadError(f"{about} needs a name of printable characters, without a slash.")
        if each.name in configs:
            raise LoadError(f"{about} is listed twice. Remove one.")
        if not (each.base_path.startswith("/") or "://" in each.base_path) or "\0" in each.base_path:
            raise LoadError(f"{about} needs a base_path that is an absolute path or a URI.")
        if each.model_platform not in ("", "tensorflow"):
            raise LoadError(
                f"{about} has the platform {each.model_platform[:200]!r}. Only tensorflow is served."
            )
        version_labels = tuple(sorted(each.version_labels.items()))
        configs[each.name] = ModelConfig(
            each.name, each.base_path, _serve(each.model_version_policy), version_labels
        )
    return tuple(configs.values())


def _serve(policy: Message) -> str | tuple[int, ...] | None:
    match policy.WhichOneof("policy_choice"):
        case "latest":
            return f"latest {max(1, policy.latest.num_versions)}"
        case "all":
            return "all"
        case "specific":
            return tuple(policy.specific.versions)
    return None
