"""mosec: usage: PORT"""

import sys

from mosec import Server, Worker

from benchmarks.peers import PATH, shared


class Model(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._engine = shared.chosen_engine()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: list[bytes]) -> list[bytes]:
        return shared.answer(self._engine, data)

    def serialize(self, data: bytes) -> bytes:
        return data


if __name__ == "__main__":
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={sys.argv[1]}", "--timeout=60000", "--log-level=error"]
    server = Server()
    server.append_worker(Model, shared.WORKERS, shared.MAX_BATCH, shared.WAIT_MS, timeout=60, route=PATH)
    server.run()
