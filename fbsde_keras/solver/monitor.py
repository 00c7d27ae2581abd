"""What a running solve shows and hears: the progress bar, TensorBoard, timings and signals."""

import collections
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from fbsde_keras.solver.callbacks import Callbacks
from fbsde_keras.train.board import TensorBoard


class Stopped(BaseException):
    """Unwinds a solve that a signal has asked to stop."""


class Monitor:
    """The outside world of one solve.

    Attributes:
        seconds: The time spent in each phase.
        board: Where to log, if anywhere.
        callbacks: The user's.
    """

    def __init__(self, progress: bool) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.board: TensorBoard | None = None
        self.callbacks = Callbacks()
        self.signal: int | None = None
        self._progress = progress and sys.stderr is not None
        self._bar: Any = None
        self._timing = False

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Within another phase, the time counts for that one."""
        if self._timing:
            yield
            return
        start, self._timing = time.perf_counter(), True
        try:
            yield
        finally:
            self.seconds[phase] += time.perf_counter() - start
            self._timing = False

    def expect(self, done: int, total: int) -> None:
        if self._bar is None:
            self._bar = tqdm(initial=done, total=total, leave=False, disable=not self._progress)
        self._bar.total = total
        self.say("compiling")

    def trained(self, row: dict[str, Any]) -> None:
        self._bar.set_description(f"training, loss {row['loss']:.2e}, Y0 {row['y0'][0]:.5g}", False)
        self._bar.update(row["iteration"] - self._bar.n)
        if self.board:
            self.board.write(row["iteration"], row["y0"], row["loss"], row["learning_rate"])

    def say(self, doing: str) -> None:
        self._bar.set_description(doing)

    def close(self) -> None:
        self.callbacks.end()
        if self._bar is not None:
            self._bar.close()
        if self.board:
            self.board.close()

    def check_signals(self) -> None:
        if self.signal:
            raise Stopped

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Holds Ctrl-C and SIGTERM until `check_signals`, then delivers them on leaving."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def restore() -> None:
            for number, handler in before.items():
                signal.signal(number, handler)

        def hold(number: int, _: Any) -> None:
            self.signal = number
            restore()  # A second signal acts at once.

        heard = (
            n
            for n in (signal.SIGINT, signal.SIGTERM)
            if signal.getsignal(n) not in (signal.SIG_IGN, None)
        )
        before = {number: signal.signal(number, hold) for number in heard}
        try:
            with contextlib.suppress(Stopped):
                yield
        finally:
            restore()
        if self.signal:
            self.close()
            signal.raise_signal(self.signal)
            raise KeyboardInterrupt  # The user's own handler returned, but the solve is over.
