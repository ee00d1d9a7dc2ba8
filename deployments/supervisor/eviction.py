"""Decides which models are unloaded when another does not fit. No state, no I/O."""

from collections.abc import Callable, Sequence

from deployments.placement.hardware import Hardware
from deployments.placement.plan import Placement, lay_out
from deployments.supervisor.revisions import Revision

# Routers report once a second, so a model that was used more recently may be busy right now.
IDLE_SECONDS = 1.5
# When two models are busy and only one fits, each stays loaded for this long.
_LEAST_STAY_SECONDS = 10


def may_move(revision: Revision, hardware: Hardware) -> bool:
    return hardware.is_predictable and not revision.has_state


def make_way(
    newcomer: Revision,
    loaded: Sequence[Revision],
    replaced: Sequence[Revision],
    demand_of: Callable[[Revision], Placement],
    hardware: Hardware,
    now: float,
) -> list[Revision] | None:
    """Returns the revisions to unload now, which may be none yet, or None when waiting would not help.

    Idle models go first. Next the versions that the newcomer has `replaced` stop, and are loaded again if it
    fails. Last, other models move: they are unloaded, and then placed afresh together with the newcomer.
    Requests for all of them wait meanwhile.
    """
    optional = sorted((each for each in loaded if each.may_unload), key=lambda each: each.last_used)
    overdue = now - newcomer.since > _LEAST_STAY_SECONDS
    willing = [
        each
        for each in optional
        if each.state == "ready"
        and (now - each.last_used > IDLE_SECONDS or (overdue and now - each.since > _LEAST_STAY_SECONDS))
    ]
    old = [each for each in replaced if each not in willing]
    movable = [
        each for each in loaded if may_move(each, hardware) and each not in optional and each not in old
    ]

    def fits_without(gone: Sequence[Revision]) -> bool:
        demands = [demand_of(each) for each in (newcomer, *gone) if each is newcomer or each in movable]
        return lay_out(demands, hardware, [each.holding for each in loaded if each not in gone]) is not None

    # A busy model that may unload is waited for, rather than disturbing one that may not.
    tiers: list[list[Revision]] = [[], old, old + movable]
    if (others := next((each for each in tiers if fits_without(optional + each)), None)) is None:
        return None
    if newcomer.may_unload:  # or any caller could restart a model at the peak of its load
        others = [each for each in others if each in old or each.holding == each.placement]
    if not fits_without(gone := willing + others):
        return []
    for each in reversed(gone):  # spare those whose room is not needed, the most valuable first
        if fits_without(rest := [other for other in gone if other is not each]):
            gone = rest
    return gone
