"""How a command ends on Ctrl-C and SIGTERM."""

import signal
import sys

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def exit_on_signal(number: int, _frame: object) -> None:
    """A handler that unwinds, and so closes the pipeline. SIGTERM's own would leave its actors."""
    sys.exit(128 + number)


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
