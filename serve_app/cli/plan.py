"""`tagserve plan`"""

import json
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import LoadError, TagserveError
from serve_app.cli import flags
from serve_app.cli.terminal import say, size, table, warn

if TYPE_CHECKING:
    from serve_app.offline.planning import Planned


@click.command("plan")
@click.argument("models")
@flags.scale
@flags.hardware
@flags.as_json
def command(as_json: bool, **options: Any) -> None:
    """Show what each model in MODELS would get of this machine, or of the one that the flags describe.

    Exits with 1 if a model can't load or does not fit.
    """
    from deployments.contract.options import parse_options
    from deployments.machine.cards import as_reported, given_cards
    from deployments.placement.hardware import shares_in_use, this_machine
    from serve_app.offline.planning import plan_folder

    parsed = parse_options(flags.given(options), as_flags=True)
    try:
        names = given_cards(parsed.gpus)
    except TagserveError:
        if parsed.gpus is None:
            raise
        names = tuple(map(str, range(parsed.gpus)))  # then the flags describe another machine
    hardware = this_machine(parsed, names)
    plans = list(map(_described, plan_folder(options["models"], hardware)))
    loads = [
        round(
            sum(each.get("gpu_share", 0) * each.get("cards", ()).count(as_reported(card)) for each in plans),
            4,
        )
        for card in names
    ]
    if as_json:
        machine = {"cores": hardware.cores, "gpus": len(names), "gpu_memory": hardware.card_bytes}
        click.echo(json.dumps(machine | {"gpu_shares": loads, "models": plans}, indent=2))
    else:
        cards = f"{len(names)} x GPU of {size(hardware.card_bytes)}" if hardware.cards else "no GPU"
        say(f"{hardware.cores} cores, {size(hardware.memory_bytes)} of memory for models, {cards}\n")
        titles = ("TAG", "VERSION", "ENGINE", "REPLICAS", "BATCH", "GPU SHARE", "STARTS ON", "MEMORY")
        say(table([titles, *(_row(each) for each in plans if "reason" not in each)]))
        for card, load in zip(names, loads, strict=True):
            say(("\n" if card == names[0] else "") + f"GPU {card}: {load:.2f} taken, {1 - load:.2f} free")
    for card, share in shares_in_use(names).items():
        if share:
            warn(f"{share:.2f} of GPU {card} is in use now, which a server started now could not have.")
    if problems := [
        f"{each['tag']} v{each['version']}: {each['reason']}" for each in plans if "reason" in each
    ]:
        raise LoadError("\n".join(problems))


def _described(planned: "Planned") -> dict[str, Any]:
    from deployments.machine.cards import as_reported

    about, placement = {"tag": planned.source.tag, "version": planned.source.version}, planned.outcome
    if isinstance(placement, LoadError):
        return about | {"reason": placement.message}
    return about | {
        "engine": placement.engine,
        "min_replicas": 0 if planned.may_unload else placement.min_replicas,
        "max_replicas": placement.max_replicas,
        "max_batch": placement.batch,
        "gpu_share": placement.share,
        "cards": list(map(as_reported, placement.cards)),
        "memory": placement.memory_bytes,
        **({"on_demand": True} if planned.on_demand else {}),
    }


def _row(plan: dict[str, Any]) -> tuple[object, ...]:
    least, most = plan["min_replicas"], plan["max_replicas"]
    where = "gpu " + ", ".join(map(str, plan["cards"])) if plan["cards"] else "cpu"
    return (
        plan["tag"],
        plan["version"],
        plan["engine"],
        least if least == most else f"{least} to {most}",
        plan["max_batch"],
        plan["gpu_share"] or "-",
        "demand" if "on_demand" in plan else where,
        size(plan["memory"]),
    )
