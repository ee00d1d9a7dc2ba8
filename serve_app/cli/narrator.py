"""Tells the person at the terminal what the server is doing."""

import shlex
from collections.abc import Callable
from urllib.parse import quote

from deployments.contract.describe import describe_model
from deployments.contract.options import ServerOptions
from deployments.contract.table import Table
from serve_app.cli.status import status_table
from serve_app.cli.terminal import say, table, warn
from serve_app.launch.access import exposure, read_access
from serve_app.launch.cluster import Cluster


class Narrator:
    def __init__(
        self, options: ServerOptions, photo: str = "photo.jpg", when_started: Callable[[], None] | None = None
    ) -> None:
        self._options = options
        self._photo = photo
        self._when_started = when_started
        self._started = False
        self._said: set[str] = set()
        self._warned: set[str] = set()
        self._access = read_access(options)
        if warning := exposure(options, self._access):
            warn(warning)

    def changed(self, routing: Table, cluster: Cluster) -> None:
        models = [describe_model(tag, entry) for tag, entry in routing.models.items()]
        states = {
            f"{model['tag']} v{each['version']}: {each['state']}"
            + (f". {each['reason']}" if each["reason"] else "")
            for model in models
            for each in model["versions"]
        }
        for line in sorted(states - self._said):
            say(line)
        warnings = {
            f"{model['tag']}: {text}"
            for model in models
            for each in model["versions"]
            for text in each["warnings"]
        }
        warnings |= {routing.problem} if routing.problem else set()
        for line in sorted(warnings - self._warned):
            warn(line)
        self._said, self._warned = states, warnings
        if routing.started and not self._started:
            self._started = True
            say(
                f"\n{status_table(models, reasons=False)}\n"
                if models
                else "\nThere is no model yet: copy one in.\n"
            )
            self._addresses(cluster, [model["tag"] for model in models if model["preprocessing"]])
            if self._when_started:
                self._when_started()

    def stopping(self) -> None:
        say("Stopping once the requests in flight are answered. Ctrl-C again stops at once.")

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
