"""Prepares the first models while Ray starts.

The Supervisor then finds their snapshots in the cache, or waits for their locks. It meets any failure again,
and reports it.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress

from deployments.contract.options import ServerOptions
from deployments.machine.lifeline import on_parent_exit, python_command
from deployments.prepare.pool import Preparer
from deployments.snapshots.cache import Cache
from deployments.sources.catalog import Catalog, Control
from deployments.sources.policy import Tag, decide

# Nobody tells us when a model that hangs has been removed.
_LONGEST_SECONDS = 300


def begin(options: ServerOptions) -> None:
    """Starts preparing, in a process of its own, because ours has another HOME while Ray starts."""
    if not os.path.exists(options.models or options.model_config_file or ""):  # a bucket would be read twice
        return
    command, environment = python_command(__name__)
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )
    assert process.stdin
    with suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), pickle.dumps(options))
    threading.Thread(target=process.wait, daemon=True).start()


async def _prepare_first(options: ServerOptions) -> None:
    catalog, preparer = Catalog(options, Control()), Preparer(Cache(), options.cache_mb * 2**20)
    catalog.follow_config_file(0)
    wanted = [source for _, found in sorted(catalog.scan().items()) for source in decide(Tag(found)).load]
    async with asyncio.timeout(_LONGEST_SECONDS):
        await asyncio.gather(*map(preparer.prepare, wanted[: preparer.slots]), return_exceptions=True)


if __name__ == "__main__":
    given = pickle.load(sys.stdin.buffer)
    on_parent_exit(lambda: os._exit(1))
    asyncio.run(_prepare_first(given))
