"""The server process behind `serve_models`. It writes one line of JSON: ready, or why not."""

import json
import os
import signal
import sys
from typing import IO, Any

from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions
from deployments.contract.table import Table
from deployments.machine.lifeline import on_parent_exit
from serve_app.launch.checks import Launch
from serve_app.launch.cluster import Cluster
from serve_app.launch.server import run_server


class _Parent:
    def __init__(self, pipe: IO[str]) -> None:
        self._pipe = pipe

    def tell(self, news: dict[str, Any]) -> None:
        if not self._pipe.closed:
            with self._pipe:
                print(json.dumps(news), file=self._pipe)

    def changed(self, table: Table, cluster: Cluster) -> None:
        if table.started:
            self.tell({})

    def stopping(self) -> None:
        self.tell(TagserveError("unavailable", "The server was stopped while it started.").to_dict())


def main(options: str, wanted: str) -> None:
    # The pipe becomes ours alone: Ray prints, and its processes would hold it open.
    parent = _Parent(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    on_parent_exit(lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        run_server(ServerOptions.model_validate_json(options), Launch.model_validate_json(wanted), parent)
    except TagserveError as error:
        parent.tell(error.to_dict())


if __name__ == "__main__":
    main(*sys.argv[1:])
