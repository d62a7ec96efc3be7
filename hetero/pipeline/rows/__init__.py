"""May rows be joined or cut here? One answer, for merged requests and for micro-batches."""

from hetero.pipeline.rows.safety import RowSafety, Verdict
from hetero.pipeline.rows.trials import Trials

__all__ = ["RowSafety", "Trials", "Verdict"]
