"""Calls to names that Ray keeps private. They are made on any cluster."""

from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv
from ray.serve.handle import DeploymentHandle

HEAD_NODE_RESOURCE = "node:__internal_head__"

_NAMESPACE = b"tagserve"


def new_handle(deployment: str, app: str) -> Any:
    """Makes a handle. Unlike `serve.get_app_handle`, it doesn't block, and no cache shuts it down."""
    return DeploymentHandle(deployment, app)


def over_grpc(handle: Any) -> Any:
    """Returns a handle that uses gRPC, which is cheaper than an actor call except for large arguments."""
    return handle.options(_by_reference=False)


def start_deleting(app: str) -> None:
    serve.delete(app, _blocking=False)


def keep_replica_port_on_node_address() -> None:
    """Binds a replica's gRPC port to the node's address, not all interfaces. Call it in the constructor.

    Callers only ever use the node's address, which on an embedded cluster is loopback.
    """
    from ray._common.network_utils import build_address  # type: ignore[attr-defined]
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)  # type: ignore[attr-defined]


def running_replicas(*deployments: str) -> dict[str, list[dict[str, Any]]]:
    """Returns what each running replica's `record_replica_metadata` gave, by app."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    found = ray.get(client._controller._all_running_replicas.remote(), timeout=10)
    return {
        key.app_name: [info.replica_metadata for info in infos]
        for key, infos in found.items()
        if key.name in deployments
    }


def proxy_host(app: str) -> str | None:
    """Returns the address on which Serve's proxy takes requests for this app, if it takes any."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    details = client.get_serve_details()
    is_routed = details["proxy_location"] != "Disabled" and details["applications"][app]["route_prefix"]
    return (client.http_config.host or "0.0.0.0") if is_routed else None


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
    """Silences the messages that Ray prints despite `log_to_driver`. They are in its own logs as well."""
    ray._private.worker.print_to_stdstream = lambda *_, **__: None


def keep_our_sigterm_handler() -> None:
    """Stops Ray from installing its SIGTERM handler, which exits with 15 and no message."""
    ray._private.utils.set_sigterm_handler = lambda sigterm_handler: None


def node_folder() -> str:
    """Returns a folder that lasts as long as this Ray cluster, and that a node's processes share."""
    node: Any = ray._private.worker._global_node
    return str(node.get_session_dir_path())


def ended_vital_process() -> str | None:
    """Returns the name of a vital process of the Ray that we started, if one has ended."""
    node: Any = ray._private.worker._global_node
    ended = [name for name, _ in node.dead_processes()] if node else []
    return next((name for name in ("gcs_server", "raylet") if name in ended), None)


def shut_down_at_once() -> None:
    """Shuts Ray down without the second that it gives each process to heed SIGTERM, which they block."""
    if node := ray._private.worker._global_node:
        kill = node.kill_all_processes
        node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})
    ray.shutdown()


def addresses_of(context: Any) -> tuple[str, str, str | None]:
    """Returns the cluster's address, its logs' folder and the dashboard's URL, from `ray.init`'s result."""
    info, dashboard = context.address_info, context.dashboard_url
    return info["address"], f"{info['session_dir']}/logs", f"http://{dashboard}" if dashboard else None
