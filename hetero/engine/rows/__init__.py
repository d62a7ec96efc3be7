"""May rows be joined or cut here? One answer, for merged requests and for micro-batches."""

from hetero.engine.rows.safety import RowSafety, Verdict
from hetero.engine.rows.trials import Trials

__all__ = ["RowSafety", "Trials", "Verdict"]
