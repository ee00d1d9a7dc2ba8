"""Options of the whole server. Those of one model are its settings."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from deployments.contract.errors import TagserveError, suggestion
from deployments.contract.limits import Limits
from deployments.contract.settings import PlainScale

Options = TypeVar("Options", bound=BaseModel)


def _as_origins(value: Any) -> list[str]:
    origins = [
        str(each).strip().rstrip("/").lower()
        for each in (value.split(",") if isinstance(value, str) else value)
    ]
    for origin in origins:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise ValueError(f"name each origin in full, as in https://app.example.com, not {origin!r}")
    return origins


class ServerOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    models: str | None = None
    model_name: str | None = Field(default=None, pattern=r"^[^/\x00-\x1f]+$")
    model_config_file: str | None = None
    poll_seconds: float | None = Field(default=None, ge=0)
    config_poll_seconds: float = Field(default=0, ge=0)
    allow_model_control: bool = False
    replay_warmup: bool = True
    scale: PlainScale | None = Field(
        default_factory=lambda: os.environ.get("TAGSERVE_SCALE") or None, validate_default=True
    )
    batch_max_size: int | None = Field(default=None, gt=0, le=4096)
    batch_wait_ms: float | None = Field(default=None, ge=0, le=10_000)
    threads: int | None = Field(default=None, gt=0)

    host: str = "127.0.0.1"
    http_port: int = Field(default=8501, ge=1, le=65535)
    grpc_port: int = Field(default=8500, ge=0, le=65535)
    tcp_port: int = Field(default=0, ge=0, le=65535)
    api_key_file: str | None = None
    admin_key_file: str | None = None
    anonymous: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    cors_origin: Annotated[tuple[str, ...], BeforeValidator(_as_origins)] = ()
    access_log: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    timeout: float = Field(default=120.0, gt=0)
    hang_seconds: float = Field(default=300.0, gt=0)
    max_queue_rows: int = Field(default=2048, gt=0)
    max_queue_mb: float = Field(default=1024, gt=0)
    max_body_mb: float = Field(default=1024, gt=0)
    max_megapixels: float = Field(default=120, gt=0)
    max_images: int = Field(default=10_000, gt=0)
    max_tensor_elements: int = Field(default=250_000_000, gt=0)
    max_json_depth: int = Field(default=64, gt=0, le=100)
    header_timeout: float = Field(default=20, gt=0)
    idle_timeout: float = Field(default=75, gt=0)
    request_memory_mb: float | None = Field(default=None, gt=0)
    memory_mb: float | None = Field(default=None, gt=0)
    cache_mb: float = Field(default=10_240, gt=0)
    gpus: int | None = Field(default=None, ge=0)
    gpu_memory: ByteSize | None = Field(default=None, gt=0)
    routers: Literal["every-node", "one"] = "every-node"
    routers_per_node: int | None = Field(default=None, gt=0, le=16)

    @field_validator("api_key_file", "admin_key_file", "tls_cert", "tls_key")
    @classmethod
    def _names_a_file(cls, value: str | None) -> str | None:
        if value == "":  # which is what an unset shell variable gives
            raise ValueError("it is empty, which would leave the server open. Name a file, or leave it out")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.models or self.model_config_file):
            raise ValueError("Name the models folder")
        if len(set(self.ports)) < len(self.ports):
            raise ValueError(f"HTTP, gRPC and TCP each need a port of their own, not {self.ports}")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        return self

    @property
    def ports(self) -> list[int]:
        return [port for port in (self.http_port, self.grpc_port, self.tcp_port) if port]

    @property
    def limits(self) -> Limits:
        return Limits(
            self.max_body_mb * 2**20, self.max_images, self.max_tensor_elements, self.max_json_depth
        )

    @property
    def url(self) -> str:
        return f"{'https' if self.tls_cert else 'http'}://{self.local_address(self.http_port)}"

    def local_address(self, port: int) -> str:
        """Returns the address at which a client on this machine reaches one of the ports."""
        return host_and_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), port)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_options(values: Mapping[str, Any], as_flags: bool = False) -> ServerOptions:
    return validated(ServerOptions, values, as_flags)


def validated(kind: type[Options], values: Mapping[str, Any], as_flags: bool = False) -> Options:
    try:
        return kind.model_validate(
            {
                name: os.fspath(each) if isinstance(each, os.PathLike) else each
                for name, each in values.items()
            }
        )
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0]) if problem["loc"] else "options"
    if problem["type"] == "extra_forbidden":
        message = f"There is no option {name!r}.{suggestion(name, kind.model_fields)}"
    else:
        shown = f"--{name.replace('_', '-')}" if as_flags else name
        cause = problem["msg"].removeprefix("Value error, ")
        message = f"{shown}: {cause}." if problem["loc"] else f"{cause}."
    raise TagserveError("bad_request", message)


@dataclass(frozen=True)
class Launcher:
    """The files by which the processes of an embedded Ray reach the process that started it."""

    folder: str

    @property
    def log_pipe(self) -> str:
        return f"{self.folder}/log"

    @property
    def ports_socket(self) -> str:
        return f"{self.folder}/ports"

    @property
    def running_mark(self) -> str:
        """A file that is removed when the server starts to stop."""
        return f"{self.folder}/running"


class Site(BaseModel):
    """What the launcher knows about the place where the graph runs."""

    model_config = ConfigDict(frozen=True)

    environment: dict[str, str] = {}
    """Environment variables for our replicas."""
    home_node: str | None = None
    """The node that sees the models folder. The head, if none is named."""
    dashboard: str | None = None
    embedded: bool = False
    """Whether the Ray cluster is a single node that tagserve started for itself."""
    cards: tuple[str, ...] = ()
    """The cards of an embedded cluster's node, as CUDA names them."""
    launcher: Launcher | None = None


@dataclass(frozen=True)
class LogOptions:
    level: str
    format: str
    pipe: str | None = None

    @classmethod
    def of(cls, options: ServerOptions, site: Site) -> Self:
        return cls(options.log_level, options.log_format, site.launcher.log_pipe if site.launcher else None)
