"""SIGTERM and Ctrl-C during training: the first asks for a save, and a second stops at once."""

import signal
import threading
from types import FrameType
from typing import Any

from posemb.errors import Stopped

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self.number = 0  # of the signal, once one has come
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._hear) for number in SIGNALS}
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _hear(self, number: int, frame: FrameType | None) -> None:
        # A scheduler and a parent process may both pass on the same SIGTERM.
        if self.number == number == signal.SIGINT:
            raise Stopped(number)
        self.number = number
