"""Tells a loop that only passes a value from block to block, and so can run on their worker.

    for block in self.blocks[:count]:
        hidden = block(hidden, mask, cache=cache, **kwargs)

Nothing in such a loop can see what happens between two blocks, so one call may stand for many. Any
other loop gets its blocks one by one, with the same results.
"""

import ast
import dis
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

_GET_ITER = dis.opmap["GET_ITER"]
_PLAIN_ITERABLE = (ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.Load)


def is_chain(frame: FrameType) -> bool:
    """Whether the frame is at the start of such a loop."""
    code = frame.f_code
    return code.co_code[frame.f_lasti] == _GET_ITER and frame.f_lineno in _lines_of_chains(code)


@lru_cache(maxsize=1024)
def _lines_of_chains(code: CodeType) -> set[int]:
    """There are none unless the code's file still compiles to this very code."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in _codes_in(compile(tree, code.co_filename, "exec", dont_inherit=True)):
            return set()
    except (SyntaxError, ValueError):
        return set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        first_line = (function.decorator_list or [function])[0].lineno
        if (function.name, first_line) == (code.co_name, code.co_firstlineno):
            loops = (node for node in ast.walk(function) if isinstance(node, ast.For))
            return {loop.lineno for loop in loops if _only_chains(loop, function, code)}
    return set()


def _only_chains(loop: ast.For, function: ast.FunctionDef, code: CodeType) -> bool:
    match loop:
        case ast.For(
            target=ast.Name(block),
            body=[
                ast.Assign([ast.Name(hidden)], ast.Call(ast.Name(called), [first, *rest], named))
            ],
        ) if called == block and isinstance(first, ast.Name) and first.id == hidden:
            others = [*rest, *(keyword.value for keyword in named)]
        case _:
            return False
    # Only this function can change its own variables, unless a closure shares them.
    steady = set(code.co_varnames) - set(code.co_cellvars)
    names = [node.id for node in others if isinstance(node, ast.Name)]
    uses = sum(isinstance(node, ast.Name) and node.id == block for node in ast.walk(function))
    return (
        all(isinstance(node, ast.Name | ast.Constant) for node in others)
        and all(isinstance(node, _PLAIN_ITERABLE) for node in ast.walk(loop.iter))
        and steady >= {hidden, block, *names}
        and not {hidden, block} & {*names}
        and uses == 2  # in the loop's head, and in its call
    )


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)
