"""Work that is done ahead, in case it is needed. Nothing waits for it, not even the end of the process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class Background:
    def __init__(self, threads: int) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads = threads
        self._stopped = False
        for _ in range(threads):
            threading.Thread(target=self._work, daemon=True).start()

    def submit(self, work: Callable[[], object]) -> None:
        if self._threads:
            self._queue.put(work)

    def stop(self) -> None:
        self._stopped = True
        for _ in range(self._threads):
            self._queue.put(None)

    def _work(self) -> None:
        while (work := self._queue.get()) and not self._stopped:
            with suppress(Exception):  # whoever really needs the answer asks again, and gets the error
                work()
