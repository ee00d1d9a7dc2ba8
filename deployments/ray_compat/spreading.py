"""Gets a replica off its sibling's card, on a cluster where only Ray may hand out cards."""

import fcntl
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.ray_compat.internals import node_folder

_RESERVE_SECONDS = 3

_held: list[IO[str]] = []


def unshared_card(app: str, share: float, given: str) -> str:
    """Returns a card that no other replica of this app is on, or `given` if there is none.

    Ray always gives the fullest card that fits. So this reserves the share again and again, until the
    cards with siblings are full and Ray gives another. That last reservation ends with this process.
    """
    (folder := Path(node_folder(), "tagserve-cards")).mkdir(exist_ok=True)

    def is_first_on(card: str) -> bool:
        mark = (folder / f"{app}.{card.replace('/', '_')}").open("w")
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        _held.append(mark)
        return True

    if is_first_on(given):
        return given
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    ask: Any = ray.remote(num_cpus=0, num_gpus=share, max_calls=0)(lambda: str(ray.get_gpu_ids()[0]))
    with (folder / "lock").open("w") as lock, ExitStack() as unwanted:
        fcntl.flock(lock, fcntl.LOCK_EX)
        while (group := placement_group([{"GPU": share}], bundle_label_selector=[here])).wait(
            _RESERVE_SECONDS
        ):
            card: str = ray.get(
                ask.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
            )
            if is_first_on(card):
                return card
            unwanted.callback(remove_placement_group, group)
        remove_placement_group(group)
    return given
