"""Lets `tagserve run` take TensorFlow Serving's command line, by rewriting it as our own."""

import os
import re
from collections.abc import Collection
from typing import Any

import click

from deployments.contract.errors import TagserveError
from serve_app.cli.terminal import warn

_FLAG = re.compile(r"--(port|[a-z]+(?:_[a-z0-9]+)+)(?:=(.*))?", re.DOTALL)
_SWITCH = re.compile(r"(rest_api_)?(enable|allow|use|prefer|flush|remove)_.*|.*_enabled|replay_warmup")
_RENAMED = {
    "port": "grpc-port",
    "model_config_file_poll_wait_seconds": "config-poll-seconds",
    "file_system_poll_wait_seconds": "poll-seconds",
    "tensorflow_intra_op_parallelism": "threads",
    "tensorflow_session_parallelism": "threads",
    "rest_api_port": "http-port",
    "enable_model_warmup": "replay-warmup",
}
_ALWAYS_SO = ("enable_grpc_healthcheck_service", "allow_version_labels_for_unavailable_models")
_INSTEAD = {
    "rest_api_enable_cors_support": "Name each site with --cors-origin.",
    "monitoring_config_file": "Our metrics are always at /metrics and /monitoring/prometheus/metrics.",
    "per_process_gpu_memory_fraction": "Set `gpu` in each model's settings.",
    "xla_cpu_compilation_enabled": "Set `engine: xla` in a model's settings.",
    "xla_gpu_compilation_enabled": "Set `engine: xla` in a model's settings.",
    "mixed_precision": "Set `precision: reduced` in a model's settings.",
    "enable_per_model_batching_parameters": "Set `batch` in each model's settings.",
}
# To go on without one of these would let in callers whom it was meant to keep out.
_REFUSED = {
    "ssl_config_file": "Use --tls-cert and --tls-key, and --api-key-file in place of client certificates.",
    "use_alts_credentials": "Use --tls-cert and --tls-key, with --api-key-file.",
    "grpc_socket_path": "Every local user can reach our ports, so use --port with --api-key-file.",
}
_LARGEST_BATCH = 4096
_LONGEST_WAIT_MS = 10_000


class TakingTfServingFlags(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ours = {name for parameter in self.params for name in parameter.opts}
        rewritten, warnings = rewrite(args, ours)
        for warning in warnings:
            warn(warning)
        return super().parse_args(ctx, rewritten)


def rewrite(arguments: list[str], ours: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the arguments rewritten as ours, and warnings about the flags that were dropped."""
    kept, theirs = _split(arguments)
    warnings: list[str] = []
    for flag, instead in _REFUSED.items():
        value = theirs.pop(flag, None)
        if value is not None and (_is_on(value) if _SWITCH.fullmatch(flag) else value):
            message = f"--{flag} is not supported, and to ignore it would leave the server more open."
            raise TagserveError("bad_request", f"{message} {instead}")
    base_path, name = theirs.pop("model_base_path", None), theirs.pop("model_name", None)
    if not theirs.get("model_config_file"):  # which wins over both
        kept += [base_path] if base_path else []
        tag = name or os.environ.get("MODEL_NAME") or "default"
        kept += [f"--model-name={tag}"] if base_path or name else []
    kept += _batching(theirs.pop("enable_batching", None), theirs.pop("batching_parameters_file", None))
    for flag, value in theirs.items():
        own = f"--{_RENAMED.get(flag, flag.replace('_', '-'))}"
        if flag == "rest_api_timeout_in_ms":
            kept.append(f"--timeout={_number(flag, value) / 1000}")
        elif flag == "rest_api_port" and not _number(flag, value):
            warnings.append("--rest_api_port=0 is ignored: HTTP is always on.")
        elif own == "--threads":
            kept += [f"{own}={value}"] if _number(flag, value) > 0 else []
        elif flag.endswith("poll_wait_seconds"):
            kept.append(f"{own}={max(0, _number(flag, value))}")
        elif own in ours and _SWITCH.fullmatch(flag):
            kept.append(own if _is_on(value) else f"--no-{own[2:]}")
        elif own in ours:
            kept.append(f"{own}={value}")
        elif flag not in _ALWAYS_SO:
            warnings.append(f"--{flag} has no meaning here, and is ignored. {_INSTEAD.get(flag, '')}".strip())
    return kept, warnings


def with_docker_variables(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the models from variables, as TensorFlow Serving's image does, when no option names them."""
    name, base = os.environ.get("MODEL_NAME"), os.environ.get("MODEL_BASE_PATH")
    if "models" in options or "model_config_file" in options:
        return options
    if not (name or base):
        folder = os.environ.get("TAGSERVE_MODELS")  # our own image's default
        return options | {"models": folder} if folder else options
    name = name or "model"
    return {"model_name": name, "models": f"{(base or '/models').rstrip('/')}/{name}"} | options


def _split(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    kept: list[str] = []
    theirs: dict[str, str] = {}
    left = list(arguments)
    while left:
        if not (found := _FLAG.fullmatch(argument := left.pop(0))):
            kept.append(argument)
        elif found[2] is not None:
            theirs[found[1]] = found[2]
        elif _SWITCH.fullmatch(found[1]) or not left or left[0].startswith("--"):
            theirs[found[1]] = "true"
        else:
            theirs[found[1]] = left.pop(0)
    return kept, theirs


def _batching(enabled: str | None, file: str | None) -> list[str]:
    """Returns our flags for batching. It is on by default, as it is used only where it changes no answer."""
    if enabled is not None and not _is_on(enabled):
        return ["--batch-max-size=1"]
    if not file:
        return []
    from deployments.contract.model_config import read_text_message
    from deployments.contract.protos import tf_serving

    given = read_text_message(file, tf_serving.BatchingParameters(), lenient=True)
    size, wait_ms = given.max_batch_size.value, given.batch_timeout_micros.value / 1000
    sizes = [f"--batch-max-size={min(size, _LARGEST_BATCH)}"] if size else []
    return [*sizes, f"--batch-wait-ms={min(wait_ms, _LONGEST_WAIT_MS)}"]


def _is_on(value: str) -> bool:
    return value.lower() not in ("false", "0")


def _number(flag: str, value: str) -> float:
    try:
        return float(value)
    except ValueError:
        raise TagserveError("bad_request", f"--{flag} takes a number, not {value!r}.") from None
