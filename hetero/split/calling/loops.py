"""Tells a loop that only passes a value from block to block, and so can run on their worker.

    for index, block in enumerate(self.blocks[:count]):
        hidden = block(hidden, masks[index], cache=cache, **kwargs)

Such a loop does nothing between two blocks but look up their arguments, so one call may stand for
many. Any other loop gets its blocks one by one, with the same results.
"""

import ast
import copy
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from hetero.split.calling.messages import Given

_LOOKUPS = (ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Load)
_CHOICES = (ast.IfExp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.boolop, ast.unaryop, ast.cmpop)


@dataclass
class Chain:
    """One such loop in the source."""

    index: str | None  # the variable that `enumerate` sets
    lookups: CodeType | None  # gives a block's other arguments; None if all get the same ones
    is_tried: bool = False  # it has once run block by block, with the arguments that were foreseen
    is_foreseeable: bool = True  # until a block changes what the loop looks up for a later one

    def foresee(self, frame: FrameType, count: int) -> list[Given] | None:
        """Every block's arguments but the first, as they are before any block has run."""
        assert self.lookups is not None
        variables = {
            **frame.f_locals,
            "<collect>": _collect,
            "<attribute>": _attribute,
            "<item>": _item,
        }
        try:
            return [
                eval(self.lookups, frame.f_globals, variables | {self.index or "": index})
                for index in range(count)
            ]
        except Exception:  # a lookup would run code, or is one at which the loop may fail
            return None


def chain_at(frame: FrameType) -> Chain | None:
    """The loop that the frame is about to start, if it is one."""
    is_builtin = "enumerate" not in frame.f_globals
    return _chains_in(frame.f_code).get(frame.f_lineno) if is_builtin else None


@lru_cache(maxsize=1024)
def _chains_in(code: CodeType) -> dict[int, Chain]:
    """By their lines. There are none unless the code's file still compiles to this very code."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in _codes_in(compile(tree, code.co_filename, "exec", dont_inherit=True)):
            return {}
    except (SyntaxError, ValueError):
        return {}
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        first_line = min([function.lineno, *(node.lineno for node in function.decorator_list)])
        if (function.name, first_line) == (code.co_name, code.co_firstlineno):
            # A handler would see the value from before the first block, not the last to succeed.
            handled = (node for node in ast.walk(function) if isinstance(node, ast.Try))
            left = {part for statement in handled for part in ast.walk(statement)}
            loops = (n for n in ast.walk(function) if isinstance(n, ast.For) and n not in left)
            return {loop.lineno: c for loop in loops if (c := _as_chain(loop, function, code))}
    return {}


def _as_chain(loop: ast.For, function: ast.FunctionDef, code: CodeType) -> Chain | None:
    index: str | None
    match loop.target, loop.iter:
        case ast.Name(block), blocks:
            index = None
        case ast.Tuple([ast.Name(index), ast.Name(block)]), ast.Call(
            ast.Name("enumerate"), [blocks], []
        ) if "enumerate" in code.co_names:
            pass
        case _:
            return None
    match loop.body:
        case [ast.Assign([ast.Name(hidden)], ast.Call(ast.Name(called), [first, *rest], named))]:
            others = [*rest, *(keyword.value for keyword in named)]
        case _:
            return None
    # Only this function can change its own variables, unless a closure shares them.
    own = set(code.co_varnames) - set(code.co_cellvars)
    parts = [part for argument in others for part in ast.walk(argument)]
    if not (
        called == block
        and _is_name(first, hidden)
        and own >= {hidden, block}
        and all(isinstance(part, _LOOKUPS) for part in ast.walk(blocks))
        and all(isinstance(part, _LOOKUPS + _CHOICES) for part in parts)
        and not any(_is_name(part, hidden) for part in parts)
        and sum(_is_name(node, block) for node in ast.walk(function)) == 2  # set once, called once
    ):
        return None
    if all(isinstance(n, ast.Constant) or _is_name(n, *own - {index}) for n in others):
        return Chain(index, None)
    collecting = ast.Expression(ast.Call(ast.Name("<collect>", ast.Load()), rest, named))
    collecting = ast.fix_missing_locations(_OnlyStored().visit(copy.deepcopy(collecting)))
    return Chain(index, compile(collecting, code.co_filename, "eval"))


class _OnlyStored(ast.NodeTransformer):
    """Makes a lookup raise rather than run code, which would then run twice."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        arguments = [self.visit(node.value), ast.Constant(node.attr)]
        return ast.Call(ast.Name("<attribute>", ast.Load()), arguments, [])

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        holder = ast.Call(ast.Name("<item>", ast.Load()), [self.visit(node.value)], [])
        return ast.Subscript(holder, self.visit(node.slice), ast.Load())


def _attribute(holder: Any, name: str) -> Any:
    if isinstance(getattr(type(holder), name, None), property):
        raise LookupError(name)
    return getattr(holder, name)


def _item(holder: Any) -> Any:
    if isinstance(type(holder).__getitem__, FunctionType) and not isinstance(holder, nn.Module):
        raise LookupError(type(holder))
    return holder


def _is_name(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def _collect(*args: Any, **kwargs: Any) -> Given:
    return args, tuple(kwargs.items())


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)
