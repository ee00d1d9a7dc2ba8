"""`tagserve plan`"""

import json
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import LoadError
from serve_app.cli import flags
from serve_app.cli.terminal import say, size, table

if TYPE_CHECKING:
    from deployments.supervisor.placement import Hardware


@click.command("plan")
@click.argument("models")
@flags.hardware
@flags.as_json
def command(as_json: bool, **options: Any) -> None:
    """Show what each model in MODELS would get of this machine, or of the one that the flags describe.

    Exits with 1 if a model can't load or does not fit.
    """
    from deployments.contract.options import parse_options
    from deployments.supervisor.local_hardware import this_machine

    parsed = parse_options(flags.given(options), as_flags=True)
    hardware = this_machine(parsed)
    plans = _plan(options["models"], hardware)
    loads = [
        round(sum(each.get("gpu_share", 0) * each.get("cards", ()).count(card) for each in plans), 4)
        for card in range(hardware.cards)
    ]
    if as_json:
        machine = {"cores": hardware.cores, "gpus": hardware.cards, "gpu_memory": hardware.card_bytes}
        click.echo(json.dumps(machine | {"gpu_shares": loads, "models": plans}, indent=2))
    else:
        cards = f"{hardware.cards} x GPU of {size(hardware.card_bytes)}" if hardware.cards else "no GPU"
        say(f"{hardware.cores} cores, {size(hardware.memory_bytes)} of memory for models, {cards}\n")
        titles = ("TAG", "VERSION", "ENGINE", "REPLICAS", "GPU SHARE", "STARTS ON", "MEMORY")
        say(table([titles, *(_row(each) for each in plans if "reason" not in each)]))
        for card, load in enumerate(loads):
            say(("\n" if card == 0 else "") + f"GPU {card}: {load:.2f} taken, {1 - load:.2f} free")
    if problems := [
        f"{each['tag']} v{each['version']}: {each['reason']}" for each in plans if "reason" in each
    ]:
        raise LoadError("\n".join(problems))


def _plan(location: str, hardware: "Hardware") -> list[dict[str, Any]]:
    from concurrent.futures import ThreadPoolExecutor

    from deployments.contract.manifest import Manifest
    from deployments.contract.source import Source
    from deployments.machine.devices import Device
    from deployments.supervisor.placement import DoesNotFit, Placement, place
    from serve_app import offline

    def look_at(source: Source) -> tuple[Manifest, str]:
        with offline.prepared(source) as snapshot:
            return snapshot.manifest, snapshot.choice(Device.cpu()).engine

    tags = offline.scan(location)
    sources = [source for each in tags.values() for source in offline.served_sources(each)]
    # Models that unload when idle make way for the others.
    sources.sort(key=lambda source: source.settings.replicas.min == 0)
    placed: list[Placement] = []
    plans = []
    with ThreadPoolExecutor(min(4, hardware.cores)) as pool:
        for source, looking in [(source, pool.submit(look_at, source)) for source in sources]:
            plan: dict[str, Any] = {"tag": source.tag, "version": source.version}
            try:
                manifest, engine = looking.result()
                name = f"{source.tag} v{source.version}"
                beside = partial(place, name, manifest, source.settings, engine, hardware, len(tags))
                optional = source.settings.replicas.min == 0 and not manifest.stateful
                try:
                    placement = beside(placed)
                    placed.append(placement)
                except DoesNotFit:
                    if not optional:
                        raise
                    fixed = {
                        f"{each.tag} v{each.version}" for each in sources if each.settings.replicas.min != 0
                    }
                    placement = beside([each for each in placed if each.name in fixed])
                    plan["on_demand"] = True
            except LoadError as error:
                plans.append(plan | {"reason": error.message})
                continue
            plans.append(
                plan
                | {
                    "engine": placement.engine,
                    "min_replicas": 0 if optional else placement.min_replicas,
                    "max_replicas": placement.max_replicas,
                    "gpu_share": placement.share,
                    "cards": [] if "on_demand" in plan else list(placement.cards),
                    "memory": placement.memory_bytes,
                }
            )
    return sorted(plans, key=lambda each: (each["tag"], -each["version"]))


def _row(plan: dict[str, Any]) -> tuple[object, ...]:
    least, most = plan["min_replicas"], plan["max_replicas"]
    where = "gpu " + ", ".join(map(str, plan["cards"])) if plan["cards"] else "cpu"
    return (
        plan["tag"],
        plan["version"],
        plan["engine"],
        least if least == most else f"{least} to {most}",
        plan["gpu_share"] or "-",
        "demand" if "on_demand" in plan else where,
        size(plan["memory"]),
    )
