"""Ray's variables for a cluster of one machine, which is ours alone. The environment's own win."""

ONE_MACHINE = {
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
    "AUTOSCALER_UPDATE_INTERVAL_S": "30",
}
