"""Runs the server in this process until a signal asks it to stop."""

import logging
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from deployments.contract.errors import TagserveError
from deployments.contract.options import LogOptions, ServerOptions
from deployments.contract.replica import marked_reason
from deployments.contract.table import SUPERVISOR_DEPLOYMENT, Table
from deployments.machine import logs
from deployments.machine.switches import is_on
from deployments.ray_compat.controller_interval import QUICK_SECONDS
from deployments.ray_compat.tuning import set_controller_interval
from serve_app.launch import cluster, head_start
from serve_app.launch.checks import Launch, check_launch
from serve_app.launch.cluster import Cluster

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WATCH_SECONDS = 30


class Observer(Protocol):
    def changed(self, table: Table, cluster: Cluster) -> None: ...

    def stopping(self) -> None: ...


def run_server(options: ServerOptions, launch: Launch, observer: Observer) -> None:
    """Runs the server until it is stopped. Call it on the main thread, before anything has imported Ray."""
    check_launch(options, launch)
    logs.start(LogOptions(options.log_level, options.log_format))
    cluster.set_switches(launch.address)
    warnings.filterwarnings("ignore", module="ray")
    stop = threading.Event()
    _stop_on_signals(stop)
    if not launch.address and is_on("head-start"):
        head_start.begin(options)
    ray_context = (
        cluster.joined(launch.address)
        if launch.address
        else cluster.embedded(options, launch.dashboard_port, launch.dashboard)
    )
    with ray_context as connected:
        from ray import serve

        _stop_on_signals(stop)  # again, because Ray has put in a handler that just exits
        threading.Thread(target=_announce_stop, args=[stop, connected], daemon=True).start()
        cluster.start_serve()
        if launch.name in serve.status().applications and not launch.replace:
            message = f"The cluster already has an app named {launch.name!r}."
            raise TagserveError("unavailable", f"{message} Choose another with --name, or pass --replace.")
        try:
            for table in _deploy_and_watch(options, launch.name, connected, stop):
                observer.changed(table, connected)
            observer.stopping()
        finally:
            stop.set()
            with suppress(KeyboardInterrupt):  # a second Ctrl-C gives up on the requests in flight
                signal.signal(signal.SIGINT, signal.default_int_handler)
                _delete(launch.name, connected.site.embedded)
    logger.info("The server has stopped.")
    logs.flush()


def _stop_on_signals(stop: threading.Event) -> None:
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda *_: stop.set())


def _announce_stop(stop: threading.Event, connected: Cluster) -> None:
    """Announces a stop at once, even if the main thread is busy: other processes may have the signal too."""
    stop.wait()
    connected.begin_stopping()


def _deploy_and_watch(
    options: ServerOptions, name: str, connected: Cluster, stop: threading.Event
) -> Iterator[Table]:
    from ray import serve

    from serve_app.launch.graph import build_graph

    target = serve.RunTarget(build_graph(options, connected.site), name=name, route_prefix=None)
    serve.run_many([target], wait_for_applications_running=False)
    while (app := serve.status().applications[name]).status != "RUNNING":
        if app.status == "DEPLOY_FAILED":
            said = " ".join(each.message for each in app.deployments.values())
            raise TagserveError("unavailable", marked_reason(said) or f"The server failed to start. {said}")
        if stop.wait(0.1):
            return
    supervisor: Any = serve.get_deployment_handle(SUPERVISOR_DEPLOYMENT, name)
    number = -1
    while not stop.is_set():
        answered, table = _wait_for(supervisor.watch_routed.remote(number, _WATCH_SECONDS), stop)
        if table:
            number = table.number
            yield table
        elif not (answered or stop.is_set()) and name not in serve.status().applications:
            raise TagserveError("unavailable", f"The app {name!r} was deleted from the cluster.")


def _wait_for(response: Any, stop: threading.Event) -> tuple[bool, Table | None]:
    """Returns whether the Supervisor answered, and the table if there is a new one."""
    for _ in range(_WATCH_SECONDS + 5):
        if stop.is_set():
            break
        try:
            return True, response.result(timeout_s=1)
        except TimeoutError:
            continue
        except Exception:  # the Supervisor is restarting
            stop.wait(0.5)
            return False, None
    response.cancel()  # or the Supervisor would wait for it before it stops
    return False, None


def _delete(name: str, embedded: bool) -> None:
    """Deletes the app. Routers finish their requests, and then the Supervisor deletes the model apps."""
    from ray import serve

    from deployments.ray_compat import internals

    if embedded:
        set_controller_interval(QUICK_SECONDS)
    internals.start_deleting(name)
    while name in serve.status().applications:
        time.sleep(0.05)
