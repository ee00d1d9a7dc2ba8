"""The model apps and their hardware, as Ray has them. Every call here blocks, so make it in a thread."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from deployments.contract.options import LogOptions, ServerOptions, Site
from deployments.contract.replica import ReplicaSpec, marked_reason
from deployments.contract.table import MODEL_DEPLOYMENT, PIPELINE_DEPLOYMENT, deployment_in
from deployments.machine.cards import card_memory
from deployments.model.deployment import Model
from deployments.pipeline.deployment import Pipeline
from deployments.placement.hardware import MB, Hardware, shares_in_use, this_machine
from deployments.placement.plan import gpus_to_ask_of_ray
from deployments.prepare.launch import code_version
from deployments.ray_compat import internals
from deployments.ray_compat.autoscaling import replicas_for_backlog
from deployments.ray_compat.environment import replica_environment
from deployments.ray_compat.least_busy import LeastBusy
from deployments.supervisor.revisions import Revision

_ROWS_PER_CPU_REPLICA = 8
_SCALE_DOWN_SECONDS = 30
_MOST_PER_NODE = 100  # Serve takes no more


@dataclass(frozen=True)
class AppStatus:
    failed: bool = False
    reason: str | None = None
    """The replica's own, if it gave one."""
    message: str = ""


class ServeApps:
    def __init__(self, owner: str, options: ServerOptions, site: Site) -> None:
        self._owner, self._options, self._site = owner, options, site
        # Apps that were made by other code, or under another `--scale`, are not taken over.
        self.made_by = code_version() + (options.scale or "")

    def hardware(self) -> Hardware:
        """Finds out what the cluster has to offer."""
        options, site = self._options, self._site
        if site.embedded:
            return this_machine(options, site.cards)
        nodes = [node for node in ray.nodes() if node["Alive"]]
        # A node that offers no CPU, such as a cluster's head, runs no model.
        workers = [node for node in nodes if node["Resources"].get("CPU")]
        cards = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in workers}
        sizes = [_card_bytes_on(node) for node, count in cards.items() if count and not options.gpu_memory]
        count = sum(cards.values()) if options.gpus is None else options.gpus
        allowed = options.memory_mb * MB if options.memory_mb else math.inf
        per_card = [
            node["Resources"].get("memory", math.inf) / cards[node["NodeID"]]
            for node in workers
            if cards[node["NodeID"]]
        ]
        return Hardware(
            cores=int(sum(node["Resources"]["CPU"] for node in workers)),
            cards=tuple(map(str, range(count))),
            card_bytes=options.gpu_memory or min(filter(None, sizes), default=Hardware.card_bytes),
            cards_per_node=max([1, *cards.values()]),
            nodes=max(1, len(workers)),
            memory_bytes=allowed,
            memory_per_card=min(per_card, default=allowed / max(1, count)),
            embedded=False,
        )

    def shares_in_use(self) -> dict[str, float]:
        """Returns how much of each card is held now, by anyone. That is not known on a joined cluster."""
        return shares_in_use(self._site.cards)

    def deploy(self, revision: Revision, hardware: Hardware) -> None:
        """Returns before the replicas have started."""
        assert revision.app and revision.placement and revision.snapshot
        settings, placement = revision.source.settings, revision.placement
        spec = ReplicaSpec(
            owner=self._owner,
            tag=revision.source.tag,
            version=revision.source.version,
            logs=LogOptions.of(self._options, self._site),
            launcher=self._site.launcher,
            snapshot=revision.snapshot,
            max_batch=placement.batch,
            wait_seconds=settings.batch.wait_ms / 1000,
            max_pixels=self._options.max_megapixels * 1e6,
            hang_seconds=self._options.hang_seconds,
            threads=self._options.threads,
            share=placement.share,
            card_bytes=hardware.card_bytes,
            embedded=hardware.embedded,
            may_change_card=placement.may_change_card,
        )
        environment = replica_environment() | self._site.environment
        deployment = serve.deployment(
            Pipeline if settings.steps else Model,
            name=deployment_in(revision.app),
            ray_actor_options={
                # Next to nothing, since replicas share cores; but enough to keep off a bare head.
                "num_cpus": 0.01,
                "num_gpus": gpus_to_ask_of_ray(placement, hardware),
                "runtime_env": {"env_vars": environment},
            },
            max_ongoing_requests=max(64, settings.batch.max_size * 2),
            max_constructor_retry_count=1,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False},
            **_scaling(revision),
        )
        bound = deployment.bind(spec, self._options) if settings.steps else deployment.bind(spec)
        target = serve.RunTarget(bound, name=revision.app, route_prefix=None)
        serve.run_many(
            [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )

    def delete(self, app: str) -> None:
        internals.start_deleting(app)

    def replicas(self) -> dict[str, list[dict[str, Any]]]:
        return internals.running_replicas(MODEL_DEPLOYMENT, PIPELINE_DEPLOYMENT)

    def statuses(self) -> dict[str, AppStatus]:
        found = {}
        for name, app in serve.status().applications.items():
            message = " ".join(each.message for each in app.deployments.values()) or app.message
            found[name] = AppStatus(app.status == "DEPLOY_FAILED", marked_reason(message), message)
        return found

    def save(self, checkpoint: bytes | None) -> None:
        internals.save_checkpoint(self._owner, checkpoint)

    def load(self) -> bytes | None:
        return internals.load_checkpoint(self._owner)


def _scaling(revision: Revision) -> dict[str, Any]:
    assert revision.placement
    placement, settings = revision.placement, revision.source.settings
    options: dict[str, Any] = (
        {"max_replicas_per_node": min(placement.per_node, _MOST_PER_NODE)} if placement.per_node else {}
    )
    if placement.max_replicas > 1:
        options["request_router_config"] = {"request_router_class": LeastBusy}
    if placement.min_replicas == placement.max_replicas:
        return options | {"num_replicas": placement.min_replicas}
    usual = placement.batch if placement.share else _ROWS_PER_CPU_REPLICA
    return options | {
        "autoscaling_config": AutoscalingConfig(
            min_replicas=placement.min_replicas,
            max_replicas=placement.max_replicas,
            target_ongoing_requests=settings.replicas.target_rows or usual,
            look_back_period_s=4,
            metrics_interval_s=1,
            upscale_delay_s=2,
            downscale_delay_s=min(_SCALE_DOWN_SECONDS, settings.replicas.idle_seconds),
            policy=AutoscalingPolicy(policy_function=replicas_for_backlog),
        )
    }


@cache
def _card_bytes_on(node: str) -> int | None:
    task: Any = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node})(card_memory)
    try:
        size: int | None = ray.get(task.remote(), timeout=60)
    except ray.exceptions.RayError:
        return None
    return size
