"""What a server would do with a models folder, worked out by the code that the server uses."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from deployments.contract.errors import LoadError
from deployments.contract.source import Source
from deployments.machine.devices import Device
from deployments.placement.hardware import Hardware
from deployments.placement.plan import DoesNotFit, Placement, demand, halvings_for, lay_out, plan
from serve_app import offline
from serve_app.offline.folder import Folder


@dataclass
class Planned:
    source: Source
    outcome: Placement | LoadError
    may_unload: bool = False
    on_demand: bool = False
    """Whether it fits only while another model, which may unload, is not loaded."""


def plan_folder(location: str, hardware: Hardware) -> list[Planned]:
    tags = offline.scan(location)

    def look_at(source: Source) -> Planned:
        try:
            with offline.prepared(source) as snapshot:
                manifest, engine = snapshot.manifest, snapshot.choice(Device.cpu()).engine
                wanted = demand(source, manifest, engine, hardware, len(tags), snapshot.peak())
            return Planned(source, wanted, source.settings.replicas.min == 0 and not manifest.stateful)
        except LoadError as error:
            return Planned(source, error)

    with ThreadPoolExecutor(min(4, hardware.cores)) as pool:
        found = list(
            pool.map(look_at, (source for each in tags.values() for source in offline.served_sources(each)))
        )
    with Folder(tags) as folder:
        for each in (each for each in found if each.source.settings.steps):
            try:
                folder.manifest(each.source)
            except LoadError as error:
                each.outcome = error
    wanted = [(each, each.outcome) for each in found if isinstance(each.outcome, Placement)]
    wanted.sort(key=lambda pair: (pair[0].may_unload, pair[1].name))
    optional = [asked for each, asked in wanted if each.may_unload]
    halvings = halvings_for([asked for each, asked in wanted if not each.may_unload], optional, hardware)
    wanted = [(each, asked.halved(halvings)) for each, asked in wanted]
    staying: list[Placement] = []
    for (each, asked), outcome in zip(
        wanted, plan([asked for _, asked in wanted], hardware, len(tags)), strict=True
    ):
        each.outcome = outcome
        if isinstance(outcome, Placement) and not each.may_unload:
            staying.append(asked)
        elif isinstance(outcome, DoesNotFit) and each.may_unload and lay_out([*staying, asked], hardware, []):
            each.outcome, each.on_demand = asked, True
    return found
