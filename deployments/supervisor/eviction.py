"""Decides which models are unloaded when another does not fit. No state, no I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deployments.supervisor.placement import DoesNotFit, Placement
from deployments.supervisor.revisions import Revision

# Routers report once a second, so a model that was used more recently may be busy right now.
IDLE_SECONDS = 1.5
# When two models are busy and only one fits, each stays loaded for this long.
_LEAST_STAY_SECONDS = 10


@dataclass(frozen=True)
class Tenant:
    revision: Revision
    holding: Placement


@dataclass(frozen=True)
class Wait:
    """Room is coming, perhaps once these are unloaded."""

    reason: str
    unload: tuple[Revision, ...] = ()


def place_or_evict(
    newcomer: Revision,
    place: Callable[[Sequence[Placement]], Placement],
    tenants: Sequence[Tenant],
    leaving: Sequence[Placement],
    replaces: Sequence[Revision],
    now: float,
) -> Placement | Wait:
    """Raises `DoesNotFit`, with the sums, when waiting would not help."""

    def fits_without(gone: Sequence[Tenant], shrunk: bool = False) -> bool:
        staying = [each for each in tenants if each not in gone]
        try:
            place([(each.revision.placement if shrunk else None) or each.holding for each in staying])
        except DoesNotFit:
            return False
        return True

    try:
        return place([*leaving, *(each.holding for each in tenants)])
    except DoesNotFit as error:
        shortage = error
    reason = f"It is waiting for room. {shortage.message}"
    optional = sorted(
        (each for each in tenants if each.revision.may_unload), key=lambda each: each.revision.last_used
    )
    overdue = now - newcomer.since > _LEAST_STAY_SECONDS
    willing = [
        each
        for each in optional
        if each.revision.state == "ready"
        and (
            now - each.revision.last_used > IDLE_SECONDS
            or (overdue and now - each.revision.since > _LEAST_STAY_SECONDS)
        )
    ]
    # With no room for both, the old version stops first. Its requests wait for the new one, and
    # it is loaded again if that fails.
    old = [
        each for each in tenants if any(each.revision is other for other in replaces) and each not in willing
    ]
    order = willing if fits_without(optional) else willing + old
    for count in range(len(order) + 1):
        if fits_without(order[:count]):
            gone = order[:count]
            for each in order[: max(0, count - 1)]:  # spare those whose room would not help
                if fits_without(rest := [other for other in gone if other is not each]):
                    gone = rest
            return Wait(reason, tuple(each.revision for each in gone))
    if fits_without([*optional, *old], shrunk=True):
        return Wait(reason)
    raise shortage
