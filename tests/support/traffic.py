"""Clients that keep sending while something happens to the server."""

import threading
import time
from collections import Counter

import numpy as np

from serve_app import Client
from tests.support.images import encoded
from tests.support.servers import wait_until

_LONGEST_SECONDS = 900


class Traffic:
    """For `numbered` models. Each reply is checked against its own image, and none is retried."""

    def __init__(self, url, tag, clients=16, pause=0.1, access=None, **options):
        self.failures = []
        self.answers = []
        """(version, the number of the model that answered)"""
        self._stop = threading.Event()
        self._client = Client(url, retries=0, **(access or {}))
        arguments = tag, pause, options
        self._threads = [threading.Thread(target=self._send, args=(n, *arguments)) for n in range(clients)]

    def _send(self, number, tag, pause, options):
        level = 10 * (number % 24) + 5
        image = encoded(np.full((16, 16, 3), level, np.uint8))
        deadline = time.monotonic() + _LONGEST_SECONDS
        while not self._stop.wait(pause) and time.monotonic() < deadline:
            try:
                answer = self._client[tag].predict(image, **options)
                model = next(iter(answer.outputs.values())).item() - level / 255
                assert abs(model - round(model)) < 1e-3, f"somebody else's answer: {model}"
                self.answers.append((answer.version, round(model)))
            except Exception as error:
                self.failures.append(error)

    def next_answers(self, count=32):
        """Counts the replies to requests that are sent from now on."""
        start = len(self.answers) + len(self._threads)
        wait_until(lambda: len(self.answers) >= start + count or self.failures)
        assert not self.failures
        return Counter(self.answers[start : start + count])

    def __enter__(self):
        """Returns once answers flow, so that whatever the test does next happens under load."""
        for thread in self._threads:
            thread.start()
        try:
            self.next_answers(1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self._client.close()
        assert not self.failures
