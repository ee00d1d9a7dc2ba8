"""Tries the card again for a model that has fallen back to the CPU. The CPU serves until that has worked."""

import math

from deployments.supervisor.revisions import Records, Revision


def due_for_trial(records: Records) -> Revision | None:
    """Returns a revision whose turn has come. Trials run one at a time, and after all other loads."""
    if records.trials or records.waiting:
        return None
    times = {each: each.fallback.retry_at or math.inf for each in records.loaded if each.fallback}
    due = (each for each in times if each.state == "ready" and records.now >= times[each])
    return min(due, key=times.__getitem__, default=None)


def begin_trial(revision: Revision, records: Records) -> Revision:
    """Returns a copy of the revision that waits for a card."""
    trial = Revision(
        revision.source,
        snapshot=revision.snapshot,
        manifest=revision.manifest,
        engine=revision.engine,
        peak=revision.peak,
    )
    for event in ("prepared", "unblocked"):
        records.apply(trial, event)
    records.trials[revision.source.revision] = trial
    return trial


def settle_trials(records: Records) -> None:
    """Gives a trial that has started the route, and ends one that has failed or is no longer wanted."""
    for name, trial in list(records.trials.items()):
        revision = records.revisions.get(name)
        if not (revision and revision.fallback and revision.state == "ready"):
            records.release(trial, was_routed=False)
        elif trial.state == "starting":
            continue
        elif trial.state == "evaluating":
            records.release(revision, was_routed=True)
            revision.app, revision.placement, revision.fallback = trial.app, trial.placement, None
            revision.replicas, revision.leases, revision.engine = trial.replicas, trial.leases, trial.engine
        else:
            revision.fall_back(trial.reason or revision.fallback.cause, records.now)
        del records.trials[name]
