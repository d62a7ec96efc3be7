"""The released import paths of what now lives in `pipeline`, `runtime` and `storage`."""

import sys

from hetero.pipeline import pipeline, planning
from hetero.runtime import statistics
from hetero.storage import history

for _module in (history, pipeline, planning, statistics):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
