"""Every use of a name that Ray does not promise to keep. Check these when upgrading Ray."""

from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv
from ray.serve.handle import DeploymentHandle

from deployments import worker_timer

HEAD_NODE_RESOURCE = "node:__internal_head__"

# The parts of Serve's throughput mode that need no extra ports. As replicas' variables, they
# also work on a cluster that somebody else started.
FAST_REPLICA_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "30",
    "RAY_SERVE_ROUTER_QUEUE_LEN_GAUGE_THROTTLE_S": "5",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
}

_NAMESPACE = b"tagserve"

# All but those for Ray Train and Ray Data.
_DASHBOARD_MODULES = ("Event", "Job", "Metrics", "Node", "Report", "Serve", "State", "UsageStats")
_DASHBOARD_CHECKING_SELDOM = """
import asyncio, runpy, sys
from ray.dashboard.subprocesses.handle import SubprocessModuleHandle as Handle

async def check_later(self, check=Handle._do_once_health_check):
    await asyncio.sleep(14)
    await check(self)

Handle._do_once_health_check = check_later
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def new_handle(deployment: str, app: str) -> Any:
    """Unlike `serve.get_app_handle`, this doesn't block, and no cache shuts it down under us."""
    return DeploymentHandle(deployment, app)


def over_grpc(handle: Any) -> Any:
    """gRPC is cheaper per call than an actor call, which is faster for large arguments."""
    return handle.options(_by_reference=False)


def start_deleting(app: str) -> None:
    serve.delete(app, _blocking=False)


def keep_replica_port_on_node_address() -> None:
    """Call in a replica's constructor, after which Serve opens a port on all interfaces.

    Callers only ever use the node's address, which on an embedded cluster is loopback.
    """
    from ray._common.network_utils import build_address  # type: ignore[attr-defined]
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)  # type: ignore[attr-defined]


def running_replicas(deployment: str) -> dict[str, list[dict[str, Any]]]:
    """By app: what each running replica's `record_replica_metadata` returned."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    found = ray.get(client._controller._all_running_replicas.remote(), timeout=10)
    return {
        key.app_name: [info.replica_metadata for info in infos]
        for key, infos in found.items()
        if key.name == deployment
    }


async def is_batching_alive(batched: Any) -> bool:
    return bool(await batched._is_batching_task_alive())


def save_checkpoint(key: str, value: bytes | None) -> None:
    if value is None:
        internal_kv._internal_kv_del(key.encode(), namespace=_NAMESPACE)
    else:
        internal_kv._internal_kv_put(key.encode(), value, namespace=_NAMESPACE)


def load_checkpoint(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key.encode(), namespace=_NAMESPACE)
    return value


def keep_cluster_messages_off_the_terminal() -> None:
    """Ray prints some whatever `log_to_driver` says. They are in its own logs as well."""
    ray._private.worker.print_to_stdstream = lambda *_, **__: None


def stop_forwarding_logs() -> None:
    """On a Ray of our own, whose driver prints none. The dashboard reads the files themselves."""
    node: Any = ray._private.worker._global_node
    node.kill_log_monitor(check_alive=False)


def lighten_dashboard() -> None:
    """Call before `ray.init`. Each of its modules is a process, which it would check every second."""
    from ray._private import ray_constants, services

    start = services.start_ray_process

    def start_lighter(command: list[str], process_type: str, *rest: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            script = next(at for at, word in enumerate(command) if word.endswith("dashboard.py"))
            modules = "--modules-to-load=" + ",".join(f"{name}Head" for name in _DASHBOARD_MODULES)
            command = [*command[:script], "-P", "-c", _DASHBOARD_CHECKING_SELDOM, *command[script:], modules]
        return start(command, process_type, *rest, **options)

    services.start_ray_process = start_lighter


def pace_controller(seconds: float) -> None:
    """Sets the pause between rounds of Serve's controller, which are most of an idle Ray's work."""
    from ray.serve.context import _get_global_client

    def set_pause(_: object) -> None:
        from ray.serve._private import controller

        controller.CONTROL_LOOP_INTERVAL_S = seconds  # type: ignore[attr-defined]
        worker_timer.slow_down()

    client: Any = _get_global_client()
    client._controller.__ray_call__.remote(set_pause)


def node_folder() -> str:
    """A folder that lasts as long as this Ray cluster, and that a node's processes share."""
    node: Any = ray._private.worker._global_node
    return str(node.get_session_dir_path())
