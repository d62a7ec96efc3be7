"""Values on their way in and out: files, nested lists and JSON."""

from hetero.data.conforming import conform, conform_inputs
from hetero.data.jsonable import dump_json, to_jsonable

__all__ = ["conform", "conform_inputs", "dump_json", "to_jsonable"]
