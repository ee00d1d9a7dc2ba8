"""Ray's undocumented variables and files. Ray reads its variables on import, so this imports no Ray."""

from deployments.machine import switches

NO_REPORTS_OR_UPLOADS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder, models and all.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Despite its name, this is what keeps every Ray process on loopback, on any system.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# An inherited `disabled` would let any user of this machine run code as ours.
DEMANDS_TOKEN = {"RAY_AUTH_MODE": "token"}
# These ports are fixed by default, which would keep a second server from starting cleanly.
FIXED_PORTS = ("DASHBOARD_METRIC_PORT", "AUTOSCALER_METRIC_PORT")
# Unless this file is in its HOME, the dashboard asks the network which cloud it is on.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"

# The parts of Serve's throughput mode that need no extra ports. As replicas' variables, they
# also work on a cluster that somebody else started.
_FAST_SERVE = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "30",
    "RAY_SERVE_ROUTER_QUEUE_LEN_GAUGE_THROTTLE_S": "5",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
}
# glibc would hand the buffers of each image and call back to the system, and fault them in again for
# the next. These are the values that it settles on by itself once it has freed a large block.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}


def replica_environment() -> dict[str, str]:
    return _FAST_SERVE | _KEEP_FREED_MEMORY | switches.variables()
