"""Runs an engine's loop on a thread of its own.

Only that thread touches the engine, and both callbacks run on it. Other threads send it commands,
which take effect in order, between steps. It blocks while there is nothing to do.
"""

import atexit
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from stoker.core.errors import EngineError
from stoker.core.request import Deltas, Request
from stoker.core.status import EngineStats
from stoker.engine.loop import Engine


class EngineThread:
    """Takes ownership of `engine`, and closes it when the loop ends.

    Every submitted request gets its `Finish` through `on_deltas`, unless the loop fails: then
    `on_failure` is called once, and nothing after it.
    """

    def __init__(
        self,
        engine: Engine,
        on_deltas: Callable[[Deltas], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.info = engine.info
        self._engine = engine
        self._on_deltas = on_deltas
        self._on_failure = on_failure
        self._stats = engine.stats()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # Keeps a submission from slipping in behind the end. Reentrant, as a finalizer may close.
        self._lock = threading.RLock()
        self._refusal: str | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="stoker-engine", daemon=True)
        self._thread.start()
        # A daemon thread that the interpreter's exit catches inside PyTorch aborts the process.
        atexit.register(self.close)

    def submit(self, requests: list[Request]) -> None:
        with self._lock:
            if self._refusal is not None:
                raise EngineError(self._refusal)
            self._commands.put(partial(self._engine.submit, requests))

    def cancel(self, request_ids: list[int]) -> None:
        self._commands.put(partial(self._engine.cancel, request_ids))

    def stats(self) -> EngineStats:
        """As of the latest step."""
        return self._stats

    def close(self) -> None:
        """Cancel whatever is unfinished, and wait for the loop to end."""
        atexit.unregister(self.close)
        with self._lock:
            if self._refusal is None:
                self._refusal = "The engine has been shut down."
                self._commands.put(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self) -> None:
        self._stopping = True
        self._engine.cancel_all()

    def _run(self) -> None:
        try:
            while self._engine.has_work or not self._stopping:
                self._turn()
        except Exception as error:
            with self._lock:
                self._refusal = f"The engine has failed: {error}"
            self._on_failure(error)
        finally:
            self._engine.close()

    def _turn(self) -> None:
        engine = self._engine
        if not engine.has_work:
            self._commands.get()()
        # Only those already here, so that a flood of commands cannot keep the device waiting.
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        if engine.has_work:
            deltas = engine.step()
            self._stats = engine.stats()
            if deltas.token_ids or deltas.finishes or deltas.scores:
                with engine.trace("deliver"):
                    self._on_deltas(deltas)
