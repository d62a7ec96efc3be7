"""Runs on made-up inputs, for the compiler's sake. Unlike dry runs, they use the compiled code."""

import contextlib

from hetero.worker.context import WorkerContext
from hetero.worker.state.dry_run import restoring
from hetero.worker.state.weights import is_users

NOT_COMPILED = "cannot be compiled"
"""In the error of such a module, which tells it from one that only refuses a made-up input."""


class Rehearsal:
    """`end` undoes what the user's modules did to their attributes, buffers and generators."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._undo = contextlib.ExitStack()

    def begin(self) -> None:
        roots = self._context.weights.modules.values()
        parts = {part: None for root in roots for part in root.modules() if is_users(part)}
        self._undo.enter_context(restoring(list(parts), self._context.device))

    def end(self) -> None:
        self._undo.close()
