"""Values on their way in and out: files, nested lists and JSON."""

from hetero.data.conforming import conform, conform_inputs
from hetero.data.jsonable import dump_json, to_jsonable
from hetero.data.reading import read_data
from hetero.data.tables.options import TableOptions

__all__ = ["TableOptions", "conform", "conform_inputs", "dump_json", "read_data", "to_jsonable"]
