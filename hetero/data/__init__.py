"""Values on their way in and out: files, nested lists and JSON."""

from hetero.data.conforming import conform, conform_inputs
from hetero.data.jsonable import dump_json, to_jsonable
from hetero.data.reading.options import TableOptions
from hetero.data.reading.whole import read_data

__all__ = ["TableOptions", "conform", "conform_inputs", "dump_json", "read_data", "to_jsonable"]
