"""Inputs as files and requests write them, where a ragged row may be one text, as in a CSV cell."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from hetero.data.conforming import Value, conform
from hetero.data.input_errors import element_error
from hetero.data.jsonable import to_array
from hetero.spec import InputSpec

USUAL_SEPARATOR = "|"
_OTHER_SEPARATORS = re.compile(r"[,;\s]")
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^\s,'"\[\]()]++"""
_WITHOUT_COMMAS = re.compile(rf"\[\s*+(?:(?:{_ITEM})\s*+)*+\]")
_PRINTED = re.compile(r"""[\[(](?:['"]|np\.)""")
_MOST_LITERAL_CHARACTERS = 1 << 20


def conform_written(name: str, declared: InputSpec, value: Any) -> Value:
    """As `conform`, but a ragged row may be one text, and a tensor holds labels as a list does."""
    if declared.classes is not None and isinstance(value, Tensor):
        value = to_array(value)
    if declared.ragged and isinstance(value, list):
        value = _rows_from(name, declared, value)
    return conform(name, declared, value)


def _rows_from(name: str, declared: InputSpec, cells: Sequence[Any]) -> list[Any]:
    """Each text as a list of its items. Whatever is not a text stays as it is."""
    has_numbers = declared.dtype != "string" and declared.classes is None
    rows = list(cells)
    for index, cell in enumerate(cells):
        if type(cell) is not str:
            continue
        if (written := _written_list(cell)) is not None:
            if ... in written:
                reason = "was shortened when it was written; save the table as Parquet or JSON"
                raise element_error(name, [len(cells)], index, cell, reason)
            rows[index] = written
            continue
        if _PRINTED.match(cell) and cell.endswith(("]", ")")):
            reason = "is a list whose items cannot be read; save the table as Parquet or JSON"
            raise element_error(name, [len(cells)], index, cell, reason)
        if declared.separator is None and _OTHER_SEPARATORS.search(cell.strip()):
            reason = "may be one item or several; give the input a `separator`"
            raise element_error(name, [len(cells)], index, cell, reason)
        items = filter(None, map(str.strip, cell.split(declared.separator or USUAL_SEPARATOR)))
        rows[index] = list(map(_number, items) if has_numbers else items)
    return rows


def _written_list(cell: str) -> list[Any] | None:
    """pandas writes a list as `['a', 'b']`, and a NumPy array as `['a' 'b']`."""
    if cell[:1] + cell[-1:] in ("[]", "()") and len(cell) <= _MOST_LITERAL_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if _WITHOUT_COMMAS.fullmatch(cell):  # Python would join its texts into one
                cell = f"[{','.join(re.findall(_ITEM, cell[1:-1]))}]"
            items = ast.literal_eval(_AsLiterals().visit(ast.parse(cell, mode="eval")))
            return list(items) if isinstance(items, list | tuple) else None
    return None


class _AsLiterals(ast.NodeTransformer):
    """For `nan`, `inf` and NumPy's scalars, such as `np.str_('a')`."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_scalar = ast.unparse(node.func).startswith("np.") and len(node.args) == 1
        return self.visit(node.args[0]) if is_scalar else node


def _number(item: str) -> Any:
    """A text that is no number stays, for `conform` to refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(item)
    return item
