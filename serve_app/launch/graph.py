"""Builds the Serve graph: a Router, and the Supervisor that deploys the models behind it."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from deployments.contract.options import ServerOptions, Site, parse_options
from deployments.contract.table import ROUTER_DEPLOYMENT, SUPERVISOR_DEPLOYMENT
from deployments.dispatch.node_limits import routers_per_node
from deployments.machine.hardware import usable_cores
from deployments.machine.store import absolute
from deployments.monitoring.tracing import Tracing
from deployments.ray_compat import internals
from deployments.ray_compat.autoscaling import on_every_node
from deployments.ray_compat.environment import replica_environment
from deployments.router.deployment import Router
from deployments.supervisor.deployment import Supervisor
from serve_app.launch.access import exposure, read_access

_MOST_NODES = 1000
_UNLIMITED = 100_000  # the router does its own admission
_WATCH_SECONDS = 30


def build(args: Mapping[str, Any]) -> serve.Application:
    """For `serve run serve_app:build models=...`, `serve deploy` and KubeRay.

    `args` holds `models`, and any flag of `tagserve run` that configures the server, spelled
    with underscores.
    """
    options = parse_options(args)
    if warning := exposure(options, read_access(options)):
        logging.getLogger("ray.serve").warning(warning)
    return build_graph(options, Site())


class Readiness:
    """Starts only when the server in another app is ready, as /readyz means it."""

    async def __init__(self, app: str) -> None:  # type: ignore[misc]
        internals.keep_replica_port_on_node_address()
        number = -1
        while True:
            try:
                supervisor: Any = await asyncio.to_thread(
                    serve.get_deployment_handle, SUPERVISOR_DEPLOYMENT, app
                )
                table = await supervisor.watch_routed.remote(number, _WATCH_SECONDS)
            except Exception as error:  # it is not deployed yet, or is restarting
                logging.getLogger("ray.serve").info(f"Waiting for the app {app!r}: {error}")
                await asyncio.sleep(1)
                continue
            if table and table.ready:
                return
            number = table.number if table else number


def build_gate(args: Mapping[str, Any]) -> serve.Application:
    """For KubeRay, which takes a cluster to be ready once its apps run: ours runs before any model."""
    # On the head, or it would keep the autoscaler from removing a worker.
    place = {"num_cpus": 0, "resources": {internals.HEAD_NODE_RESOURCE: 0.001}}
    readiness: serve.Application = serve.deployment(Readiness, ray_actor_options=place).bind(args["app"])
    return readiness


def build_graph(options: ServerOptions, site: Site) -> serve.Application:
    paths = {name: getattr(options, name) for name in ("models", "model_config_file", "access_log")}
    options = options.model_copy(update={name: absolute(path) for name, path in paths.items() if path})
    per_node = routers_per_node(options, usable_cores())
    options = options.model_copy(update={"routers_per_node": per_node})
    anywhere: dict[str, Any] = {
        "num_cpus": 0,
        "runtime_env": {"env_vars": replica_environment() | site.environment},
    }
    if site.home_node:
        at_home = anywhere | {"label_selector": {"ray.io/node-id": site.home_node}}
    else:
        at_home = anywhere | {"resources": {internals.HEAD_NODE_RESOURCE: 0.001}}
    common: dict[str, Any] = {
        "max_ongoing_requests": _UNLIMITED,
        "max_constructor_retry_count": 1,
        "health_check_period_s": 2,
        "health_check_timeout_s": 15,
        "graceful_shutdown_wait_loop_s": 0.1,
        "logging_config": {"enable_access_log": False},
    }
    routers: dict[str, Any] = {"ray_actor_options": at_home, "num_replicas": per_node}
    if options.routers == "every-node" and not site.embedded:
        scaling = AutoscalingConfig(
            min_replicas=per_node,
            max_replicas=per_node * _MOST_NODES,
            upscale_delay_s=0,
            downscale_delay_s=0,
            policy=AutoscalingPolicy(policy_function=on_every_node),
        )
        routers = {
            "ray_actor_options": anywhere,
            "autoscaling_config": scaling,
            "max_replicas_per_node": per_node,
        }

    supervisor = serve.deployment(
        Supervisor,
        name=SUPERVISOR_DEPLOYMENT,
        ray_actor_options=at_home,
        graceful_shutdown_timeout_s=options.timeout + 60,  # it outlasts the routers, to clean up
        **common,
    )
    router = serve.deployment(
        serve.ingress()(Router),
        name=ROUTER_DEPLOYMENT,
        graceful_shutdown_timeout_s=options.timeout + 5,
        **common,
        **routers,
    )
    application: serve.Application = router.bind(
        options, read_access(options), site, Tracing.from_environment(), supervisor.bind(options, site)
    )
    return application
