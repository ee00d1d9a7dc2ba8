"""Makes an embedded Ray idle quietly. `TAGSERVE_DISABLE=ray-tuning` leaves it as Ray ships it.

Nothing here may be called on a cluster that somebody else started.
"""

import os
from collections.abc import Callable
from typing import Any

from deployments.machine.switches import is_on

_VARIABLES = {
    # Ray's default of 15 would leave the models next to nothing beside any other busy program.
    "RAY_worker_niceness": "0",
    # No replica could use a spare worker, since each has variables of its own.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    # Ray's timers suit a large cluster. Left alone, they take a fifth of a core from the models.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_ray_events_report_interval_ms": "10000",
    "RAY_core_worker_internal_heartbeat_ms": "5000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_event_stats": "0",
    "RAY_health_check_period_ms": "10000",
    "RAY_raylet_check_for_unexpected_worker_disconnect_interval_ms": "3000",
    "RAY_grpc_client_check_connection_status_interval_milliseconds": "5000",
    "GCS_CHECK_ALIVE_INTERVAL_SECONDS": "15",
    "RAY_metrics_report_interval_ms": "15000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "METRICS_RECORD_INTERVAL_S": "60",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "5",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "15",
}

# The modules behind the pages for Serve, the cluster, actors and logs. Each is a process of about 25 MB.
_DASHBOARD_MODULES = ("Node", "Report", "Serve", "State", "UsageStats")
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


def set_variables() -> None:
    """Sets Ray's tuning variables, except those already set. Call it before Ray is imported."""
    for name, value in _VARIABLES.items() if is_on("ray-tuning") else ():
        os.environ.setdefault(name, value)


def start_ray(meanwhile: Callable[[], None], **options: Any) -> Any:
    """Calls `ray.init` with fewer processes. If there is a dashboard to wait for, it calls `meanwhile`."""
    import ray
    from ray._private import ray_constants, services
    from ray._private.node import Node

    start, start_dashboard, is_tuned = services.start_ray_process, Node.start_api_server, is_on("ray-tuning")

    def start_lighter(command: list[str], process_type: str, *rest: Any, **more: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            # If another Ray on this machine has its agent's usual port, the dashboard shows no logs.
            usual = f"--listen-port={ray_constants.DEFAULT_DASHBOARD_AGENT_LISTEN_PORT}"
            command = [word.replace(usual, "--listen-port=0") for word in command]
        if not (process_type == ray_constants.PROCESS_TYPE_DASHBOARD and is_tuned):
            return start(command, process_type, *rest, **more)
        # Each dashboard module is a process, which the dashboard would check every second.
        script = next(at for at, word in enumerate(command) if word.endswith("dashboard.py"))
        modules = "--modules-to-load=" + ",".join(f"{name}Head" for name in _DASHBOARD_MODULES)
        command = [*command[:script], "-P", "-c", _DASHBOARD_CHECKING_SELDOM, *command[script:], modules]
        process = start(command, process_type, *rest, **more)
        meanwhile()
        return process

    services.start_ray_process = start_lighter
    # One machine needs no autoscaler, and we gather the logs ourselves. The dashboard would start even
    # when it is off, for usage statistics.
    for name in ("start_monitor", "start_log_monitor", "start_api_server") if is_tuned else ():
        setattr(Node, name, lambda *_, **__: None)
    context = ray.init(**options)
    if is_tuned and options["include_dashboard"] is not False:
        node: Any = ray._private.worker._global_node
        start_dashboard(node, include_dashboard=None, raise_on_failure=False)
        context.dashboard_url = node.webui_url
    return context


def set_controller_interval(seconds: float) -> None:
    """Sets the pause between rounds of Serve's controller, which are most of an idle Ray's work."""
    from ray.serve.context import _get_global_client

    def set_pause(_: object) -> None:
        from ray.serve._private import controller

        controller.CONTROL_LOOP_INTERVAL_S = seconds  # type: ignore[attr-defined]

    if is_on("ray-tuning") and is_on("slow-controller"):
        client: Any = _get_global_client()
        client._controller.__ray_call__.remote(set_pause)
