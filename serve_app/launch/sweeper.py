"""Ends what is left of an embedded Ray once the server's process is gone.

If that process is killed outright, Ray's agents spend a minute trying to report it.
"""

import os
import select
import time
from contextlib import suppress

import psutil

# The agents start with Ray. Its workers, which come later, end by themselves.
_LOOK_SECONDS = 30
_GRACE_SECONDS = 3


def main() -> None:
    server, family = psutil.Process().parent(), set[psutil.Process]()
    until = time.monotonic() + _LOOK_SECONDS
    while server:
        with suppress(psutil.Error):
            family.update(server.children(recursive=True))
        # The server never writes to our input, which closes when it ends.
        if select.select([0], [], [], 1 if time.monotonic() < until else None)[0]:
            break
    others = [each for each in family if each.pid != os.getpid()]
    for process in psutil.wait_procs(others, timeout=_GRACE_SECONDS)[1]:
        with suppress(psutil.Error):
            process.kill()  # psutil makes sure that the id is still this process's


if __name__ == "__main__":
    main()
