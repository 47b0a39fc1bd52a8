"""Starts child processes that cannot outlive their parent.

The parent holds the write end of each child's standard input. However the parent ends, the child
reads end-of-file there.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

Child = subprocess.Popen[bytes]


def start_child(module: str, *arguments: str, pass_fds: Sequence[int] = ()) -> Child:
    return subprocess.Popen(
        # -P and the parent's path: the child imports what the parent would, and nothing else.
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        pass_fds=pass_fds,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which ends children in order.
    )


def stop_children(children: Sequence[Child], *, timeout: float) -> None:
    """Tells them to exit, and kills any that has not within `timeout` seconds."""
    for child in children:
        if child.stdin is not None:
            child.stdin.close()
    for child in children:
        try:
            child.wait(timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def on_exit(child: Child, report: Callable[[int], None]) -> None:
    """Calls `report` with the child's exit status, on the event loop that is running now."""
    loop = asyncio.get_running_loop()

    def watch() -> None:
        status = child.wait()
        with contextlib.suppress(RuntimeError):  # The loop has closed, so this exit was asked for.
            loop.call_soon_threadsafe(report, status)

    threading.Thread(target=watch, daemon=True).start()


def exit_with_parent(tidy: Callable[[], None] = lambda: None, *, is_daemon: bool = False) -> None:
    """In a child: exits once the parent has died or wants it to, whatever else is going on.

    SIGTERM is left to the parent, which needs its children in order to drain. systemd and Slurm
    send it to every process.
    """

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 1):
                pass
        try:
            tidy()
        finally:
            os._exit(0)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=is_daemon).start()


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps by the system for lack of memory"
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}"
