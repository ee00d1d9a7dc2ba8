"""Options of the whole server. Those of one model are its settings."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError

from deployments.contract.errors import TagserveError, suggestion


class ServerOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    models: str
    host: str = "127.0.0.1"
    http_port: int = Field(8501, ge=1, le=65535)
    poll_seconds: float = Field(1.0, gt=0)
    timeout: float = Field(120.0, gt=0)
    hang_seconds: float = Field(300.0, gt=0)
    max_queue_rows: int = Field(2048, gt=0)
    max_queue_mb: float = Field(1024, gt=0)
    max_body_mb: float = Field(512, gt=0)
    max_megapixels: float = Field(120, gt=0)
    memory_mb: float | None = Field(None, gt=0)
    cache_mb: float = Field(10_240, gt=0)
    gpus: int | None = Field(None, ge=0)
    gpu_memory: ByteSize | None = None
    routers: Literal["every-node", "one"] = "every-node"

    @property
    def ports(self) -> list[int]:
        return [self.http_port]

    @property
    def url(self) -> str:
        """Where a client on this machine finds the HTTP port."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.http_port}"


def parse_options(values: Mapping[str, Any], as_flags: bool = False) -> ServerOptions:
    try:
        return ServerOptions.model_validate(dict(values))
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0]) if problem["loc"] else "options"
    if problem["type"] == "extra_forbidden":
        message = f"There is no option {name!r}.{suggestion(name, ServerOptions.model_fields)}"
    else:
        shown = f"--{name.replace('_', '-')}" if as_flags and problem["loc"] else name
        message = f"{shown}: {problem['msg'].removeprefix('Value error, ')}."
    raise TagserveError("bad_request", message)


class Site(BaseModel):
    """What the launcher knows about the place where the graph runs."""

    model_config = ConfigDict(frozen=True)

    environment: dict[str, str] = {}
    """Variables for our replicas."""
    home_node: str | None = None
    """The node that sees the models folder. The head, if none is named."""
    embedded: bool = False
    """The Ray cluster is one node, and ours alone."""
