"""What a launch asks for, and what can be found wrong with it before Ray takes seconds to start."""

import os
from pathlib import Path

from pydantic import BaseModel, Field

from deployments.contract.errors import TagserveError, cause_of
from deployments.contract.options import ServerOptions
from deployments.machine import switches
from deployments.machine.sockets import bind
from deployments.machine.store import open_store
from deployments.snapshots.cache import Cache
from deployments.sources.catalog import configs_in_file
from serve_app.launch.access import read_access

APP_NAME = "tagserve"


class Launch(BaseModel, frozen=True):
    """How to get a cluster, and what to be called in it."""

    address: str | None = None
    dashboard_port: int | None = Field(default=None, ge=1, le=65535)
    name: str = APP_NAME
    replace: bool = False
    dashboard: bool = True


def check_launch(options: ServerOptions, launch: Launch) -> None:
    if options.models:
        store = open_store(options.models)
        try:
            store.entry(store.root)
        except Exception as error:
            message = f"The models folder {options.models} can't be read: {cause_of(error)}."
            raise TagserveError("not_found", f"{message} `tagserve demo` makes one to try.") from None
    if options.model_config_file:
        configs_in_file(options)
    if not launch.address:  # a cluster's nodes have caches of their own
        Cache().check_writable()
        _check_access_log(options.access_log)
    read_access(options)
    switches.disabled()
    if not launch.replace:
        for port in options.ports:
            bind(options.host, port, shared=False).close()
    if launch.dashboard and launch.dashboard_port:
        bind("127.0.0.1", launch.dashboard_port, shared=False).close()


def _check_access_log(path: str | None) -> None:
    if path:
        file = Path(path).expanduser()
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise TagserveError("bad_request", f"--access-log: {path} can't be written. Choose another file.")
