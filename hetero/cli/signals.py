"""How a command ends on Ctrl-C and SIGTERM."""

import atexit
import contextlib
import os
import signal
import sys

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_received: list[int] = []


def exit_on_signal(number: int, _frame: object) -> None:
    """A handler that unwinds, and so closes the pipeline. SIGTERM's own would leave its actors."""
    _received.append(number)
    sys.exit(128 + number)


def end_if_signalled() -> None:
    """Call it once all has unwound.

    Ray turns an exit within its waits into status 1. And a thread that is still inside torch or
    pyarrow aborts the process if the interpreter is torn down around it.
    """
    if _received:
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(128 + _received[0])


def exit_on_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, exit_on_signal)


class StopRequest:
    """Once it is made, Ctrl-C and SIGTERM only ask to stop after the current step."""

    def __init__(self) -> None:
        self.exit_status = 0
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)

    def is_set(self) -> bool:
        return self.exit_status != 0

    def _on_signal(self, number: int, _frame: object) -> None:
        self.exit_status = 128 + number
        # Only a person at a keyboard means "now" by asking twice; supervisors repeat SIGTERM.
        signal.signal(signal.SIGINT, exit_on_signal)
