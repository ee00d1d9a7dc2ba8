"""An HTTP client that threads can share."""

from typing import Any

import httpx


class SharedHttp(httpx.Client):
    """Lends each call a connection pool of its own. End it with `close`.

    In one pool, a thread that looks for dead connections can take the reply that another is about
    to read for the server's hanging up, and close that socket.
    """

    def __init__(self, *, verify: Any, trust_env: bool, **options: Any) -> None:
        # Made once, since loading the certificate store takes longer than most calls.
        context = httpx.create_ssl_context(verify, trust_env=trust_env)
        self._options: dict[str, Any] = options | {"verify": context, "trust_env": trust_env}
        super().__init__(**self._options)
        self._pools: list[httpx.Client] = []
        self._free: list[httpx.Client] = []

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if self.is_closed:
            raise RuntimeError("This client is closed. Make a new one.")
        try:
            pool = self._free.pop()
        except IndexError:
            self._pools.append(pool := httpx.Client(cookies=self.cookies.jar, **self._options))
        try:
            return pool.send(request, **options)
        finally:
            self._free.append(pool)

    def close(self) -> None:
        super().close()
        for pool in self._pools:
            pool.close()
