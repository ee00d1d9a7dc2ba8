"""Tells the person at the terminal what the server is doing."""

import logging
import shlex
from collections.abc import Callable
from urllib.parse import quote

from deployments.contract.describe import describe_model
from deployments.contract.options import ServerOptions
from deployments.contract.table import Table
from deployments.machine import logs
from serve_app.cli.status import status_table
from serve_app.cli.terminal import say, table
from serve_app.launch.access import exposure, read_access
from serve_app.launch.cluster import Cluster

logger = logging.getLogger(__name__)

_LEVELS = {"failed": logging.ERROR, "missing": logging.WARNING}

Line = tuple[int, str, str | None, int | None]
"""A log line's level, text, tag and version."""


class Narrator:
    def __init__(
        self, options: ServerOptions, photo: str = "photo.jpg", when_started: Callable[[], None] | None = None
    ) -> None:
        self._options = options
        self._photo = photo
        self._when_started = when_started
        self._started = False
        self._said: set[Line] = set()
        self._access = read_access(options)

    def changed(self, routing: Table, cluster: Cluster) -> None:
        models = [describe_model(tag, entry) for tag, entry in routing.models.items()]
        lines: set[Line] = set()
        for model in models:
            for each in model["versions"]:
                about, name = (model["tag"], each["version"]), f"{model['tag']} v{each['version']}"
                level = _LEVELS.get(each["state"], logging.INFO)
                reason = f". {each['reason']}" if each["reason"] else ""
                lines.add((level, f"{name}: {each['state']}{reason}", *about))
                lines |= {(logging.WARNING, f"{model['tag']}: {text}", *about) for text in each["warnings"]}
        general = (routing.problem, exposure(self._options, self._access))
        lines |= {(logging.WARNING, text, None, None) for text in general if text}
        for level, text, tag, version in sorted(lines - self._said, key=lambda line: line[:2]):
            logger.log(level, text, extra={"model": tag, "version": version})
        self._said = lines
        if routing.started and not self._started:
            self._started = True
            logger.info("The server has started, at %s.", self._options.url)
            if self._options.log_format == "json":  # then a program reads the output, and wants only the log
                return
            logs.flush()
            say(
                f"\n{status_table(models, reasons=False)}\n"
                if models
                else "\nThere is no model yet: copy one in.\n"
            )
            self._addresses(
                cluster,
                [model["tag"] for model in models if model["preprocessing"] and not model["question"]],
            )
            if self._when_started:
                self._when_started()

    def stopping(self) -> None:
        logger.info("Stopping once the requests in flight are answered. Ctrl-C again stops at once.")

    def _addresses(self, cluster: Cluster, tags: list[str]) -> None:
        options, url = self._options, self._options.url
        rows = [("HTTP", f"{url}  (the console; routes at /docs)")]
        ports = {"gRPC": options.grpc_port, "TCP": options.tcp_port}
        rows += [(name, options.local_address(port)) for name, port in ports.items() if port]
        if cluster.site.dashboard:
            rows.append(("Dashboard", f"{cluster.site.dashboard}  (token: `ray get-auth-token`)"))
        rows += [("Ray", cluster.address), ("Logs", cluster.logs)]
        say(table(rows))
        key = ' -H "Authorization: Bearer $TAGSERVE_API_KEY"' if self._access.api_keys else ""
        target = f"{url}/predict/{quote(tags[0], safe='') if tags else 'TAG'}"
        say(f"\nTry: curl --data-binary @{shlex.quote(self._photo)} {target}{key}")
