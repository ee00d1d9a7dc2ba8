"""Whether OpenTelemetry's variables ask for traces. It is loaded only if they do."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deployments.monitoring.spans import Spans

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tracing:
    """The launcher's variables, which a cluster's nodes lack. They may hold the collector's key."""

    variables: Mapping[str, str] = field(repr=False)

    @classmethod
    def from_environment(cls) -> "Tracing":
        return cls({name: value for name, value in os.environ.items() if name.startswith("OTEL_")})

    def start(self) -> "Spans | None":
        os.environ.update(self.variables)  # which is where OpenTelemetry reads them
        exporters = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
        if not (_setting("ENDPOINT") and "otlp" in exporters.lower()):
            return None
        try:
            from deployments.monitoring.spans import Spans

            return Spans(over_grpc=_setting("PROTOCOL") == "grpc")
        except ImportError:
            logger.warning("No traces are sent. They need the `tracing` extra: pip install '.[tracing]'.")
        except (ValueError, OSError) as error:
            logger.warning("No traces are sent. Correct the OTEL_ variables: %s", error)
        return None


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
