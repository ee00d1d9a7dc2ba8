"""Connects to Ray: an embedded one that talks to nothing outside, or an existing cluster.

Ray reads its switches when it is imported, so this module must come first.
"""

import fcntl
import logging
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from deployments.contract.errors import TagserveError
from deployments.contract.options import Launcher, ServerOptions, Site
from deployments.machine import hardware, logs, signals
from deployments.machine.cards import find_card, given_cards
from deployments.machine.libraries import has_cuda_libraries
from deployments.machine.lifeline import python_command
from deployments.ray_compat import tuning
from deployments.ray_compat.environment import (
    BOOTSTRAP_FILE,
    DEMANDS_TOKEN,
    FIXED_PORTS,
    LOOPBACK_ONLY,
    NO_REPORTS_OR_UPLOADS,
)
from serve_app.launch.services import LauncherServices

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 2 * 2**30
_EXIT_SECONDS = 3
_OWN_PORTS = range(20_000, 30_000)
_NO_GPU_EXTRA = (
    "This machine has a GPU, but tagserve was installed without its CUDA libraries, so models will run on "
    "the CPU. Install them with `pip install '.[gpu]'`, or pass `--gpus 0`."
)


@dataclass(frozen=True)
class Cluster:
    site: Site
    address: str
    logs: str
    begin_stopping: Callable[[], None] = lambda: None


def free_port() -> int:
    """Not one that the system hands out, which any of Ray's sockets could take before we bind it."""
    for _ in range(1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port := secrets.choice(_OWN_PORTS))):
            return port
    raise TagserveError("unavailable", "No free port was found on loopback. Name one.")


def set_switches(address: str | None) -> None:
    local = address is None or address.startswith(("127.", "localhost"))
    os.environ.update(NO_REPORTS_OR_UPLOADS | (LOOPBACK_ONLY if local else {}))
    if address is None:
        os.environ.update(DEMANDS_TOKEN)
        tuning.set_variables()
        for name in FIXED_PORTS:
            os.environ.setdefault(name, str(free_port()))
        if "RAY_AUTH_TOKEN" not in os.environ:
            os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(_token_file()))


@contextmanager
def embedded(options: ServerOptions, dashboard_port: int | None, dashboard: bool = True) -> Iterator[Cluster]:
    from deployments.ray_compat import internals

    internals.keep_our_sigterm_handler()
    cards = given_cards(options.gpus)
    if any(map(find_card, cards)) and not has_cuda_libraries():
        logger.warning(_NO_GPU_EXTRA)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
    home = str(Path.home())
    command, environment = python_command("serve_app.launch.sweeper")
    with signals.shielding_children():
        sweeper = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
    with tempfile.TemporaryDirectory(prefix="tagserve-") as private_home:
        Path(private_home, BOOTSTRAP_FILE).write_text("{}")
        services = LauncherServices(launcher := Launcher(private_home), options.host)

        def give_up(reason: str) -> None:
            """Any call to Ray might now wait for ever, and so might this process's main thread."""
            logger.critical("%s The server stops. Ray's logs are in %s.", reason, cluster.logs)
            logs.flush()
            _kill(each for each in psutil.Process().children(recursive=True) if each.pid != sweeper.pid)
            shutil.rmtree(private_home, ignore_errors=True)
            os._exit(1)

        os.environ["HOME"] = private_home
        try:
            with signals.shielding_children():
                context = tuning.start_ray(
                    start_serve,
                    address="local",
                    num_cpus=hardware.usable_cores(),
                    num_gpus=len(cards),
                    object_store_memory=min(_OBJECT_STORE_BYTES, hardware.usable_memory() // 8),
                    include_dashboard=None if dashboard else False,
                    dashboard_port=dashboard_port,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            os.environ["HOME"] = home
            # Models and their modules need the real one, for the cache and for credentials.
            site = Site(environment={"HOME": home}, embedded=True, cards=cards, launcher=launcher)
            cluster = replace(_describe(context, site), begin_stopping=services.begin_stopping)
            for folder in (private_home, Path(cluster.logs).parent):
                _keep_from_cleaners(folder)
            services.watch(internals.ended_vital_process, give_up)
            yield cluster
        finally:
            services.done.set()
            os.environ["HOME"] = home
            ours = psutil.Process().children(recursive=True)
            internals.shut_down_at_once()
            _kill(ours)
            sweeper.communicate()
            psutil.wait_procs(ours, timeout=_EXIT_SECONDS)


def _keep_from_cleaners(folder: str | Path) -> None:
    """systemd deletes old temporary files, except in a folder that is locked. The lock ends with us."""
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def joined(address: str) -> Iterator[Cluster]:
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        context = ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise TagserveError(
            "unavailable",
            f"Can't join a Ray cluster at {address}: {str(error).splitlines()[0].rstrip('.')}. "
            "Run this on one of its nodes, with its token, and give the head's HOST:PORT or `auto`.",
        ) from None
    try:
        yield _describe(context, Site(home_node=ray.get_runtime_context().get_node_id()))
    finally:
        ray.shutdown()


def start_serve() -> None:
    from ray import serve

    from deployments.ray_compat import internals

    logging.getLogger("ray.serve").disabled = True
    internals.keep_cluster_messages_off_the_terminal()
    # Deploying would start Serve with a proxy on each node. One that already runs is left as it is.
    serve.start(proxy_location="Disabled")


def _describe(context: object, site: Site) -> Cluster:
    from deployments.ray_compat.internals import addresses_of

    address, logs, dashboard = addresses_of(context)
    return Cluster(site.model_copy(update={"dashboard": dashboard}), address, logs)


def _token_file() -> Path:
    """Ray's usual file, which callers with handles read; under the private HOME it would be lost."""
    path = Path.home() / ".ray" / "auth_token"
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(secrets.token_hex(32))
                draft.flush()
                os.link(draft.name, path)  # whole or not at all, even if two servers start at once
    except OSError as error:
        message = f"Ray's token can't be written to {path}: {error.strerror}."
        raise TagserveError("unavailable", f"{message} Set RAY_AUTH_TOKEN instead.") from None
    return path
