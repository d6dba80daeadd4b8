"""A copy of attention's forward that hands its rotary embedding to `self._fusion.rotary`.

    q = self.q_norm(x).transpose(1, 2)    becomes    rotary.defer(self.q_norm, x).transpose(1, 2)
    q, k = embed(q, k, cos, sin)          becomes    rotary.rotate(self, embed, q, k, cos, sin)

The rest is compiled as it is written, with the original's globals, closure and line numbers.
"""

import ast
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

_VIEWS = ("view", "reshape", "transpose", "contiguous")


class Rewritten(NamedTuple):
    forward: FunctionType
    norms: tuple[str, ...]
    """The children whose results reach the embedding as q and k, and nothing else. Two or none."""
    between: tuple[str, ...]
    """The children that are called while those wait."""
    original: Any
    code: CodeType
    """That of the original when it was copied. A notebook that reloads a file replaces it."""


def rewrite(forward: FunctionType, name: str) -> Rewritten | str:
    """For the calls of the global `name`. Or why there is no such copy."""
    own = inspect.unwrap(forward)
    return _rewrite(forward, own, own.__code__, name)


@functools.cache
def _rewrite(
    forward: FunctionType, own: FunctionType, code: CodeType, name: str
) -> Rewritten | str:
    tree = _source_of(own)
    if tree is None:
        return "the source of its forward cannot be read, or has changed"
    definition = next(
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and min([node.lineno, *(x.lineno for x in node.decorator_list)]) == code.co_firstlineno
    )
    me, nodes = code.co_varnames[0], list(ast.walk(definition))
    calls = [node for node in nodes if isinstance(node, ast.Call) and _is_name(node.func, name)]
    if not calls or any(call.keywords or len(call.args) != 4 for call in calls):
        return f"it does not call {name} with just q, k, cos and sin"
    norms, between = _norms_before(calls[0], definition.body, me, code.co_cellvars)
    names = tuple(ast.unparse(norm.func).removeprefix(f"{me}.") for norm in norms)
    for call in norms:
        _hand_over(call, f"{me}._fusion.rotary.defer", call.func)
    for call in calls:
        _hand_over(call, f"{me}._fusion.rotary.rotate", _at(call, me), call.func)
    copy = _decorated(forward, _copy(own, _compiled(tree, code), own.__closure__))
    if copy is None:
        return "its forward has a decorator that cannot be copied"
    return Rewritten(copy, names, between, own, code)


def _source_of(function: FunctionType) -> ast.Module | None:
    """The function's file, if that still compiles to its very code."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
        is_true = code.co_name != "<lambda>" and code.co_argcount and _compiled(tree, code) == code
    except (SyntaxError, KeyError):
        return None
    return tree if is_true else None


def _compiled(tree: ast.Module, like: CodeType) -> CodeType:
    def nested(code: CodeType) -> Iterator[CodeType]:
        for each in code.co_consts:
            if isinstance(each, CodeType):
                yield from (each, *nested(each))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whole = compile(tree, like.co_filename, "exec", dont_inherit=True)
    found = {(code.co_name, code.co_firstlineno): code for code in nested(whole)}
    return found[like.co_name, like.co_firstlineno]


def _at(place: ast.AST, text: str) -> ast.expr:
    made = ast.parse(text, mode="eval").body
    for node in ast.walk(made):
        ast.copy_location(node, place)
    return made


def _hand_over(call: ast.Call, callee: str, *first: ast.expr) -> None:
    call.func, call.args = _at(call.func, callee), [*first, *call.args]


def _copy(function: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


def _decorated(forward: Any, innermost: FunctionType) -> FunctionType | None:
    """Copy each wrapper, with the next copy in the place of what it wraps."""
    if not hasattr(forward, "__wrapped__"):
        return innermost
    cells = getattr(forward, "__closure__", None) or ()
    wrapped, inner = forward.__wrapped__, _decorated(forward.__wrapped__, innermost)
    if inner is None or not any(_holds(cell, wrapped) for cell in cells):
        return None
    closure = [CellType(inner) if _holds(cell, wrapped) else cell for cell in cells]
    return _copy(forward, forward.__code__, tuple(closure))


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:
        return False


def _norms_before(
    call: ast.Call, body: list[ast.stmt], me: str, captured: tuple[str, ...]
) -> tuple[list[ast.Call], tuple[str, ...]]:
    """The calls that can wait for `q, k = call(q, k, ...)`, and the children called meanwhile.

    That statement runs whatever branches come before it, and it overwrites both names.
    """
    names = [x.id for x in call.args[:2] if isinstance(x, ast.Name) and x.id not in captured]
    ends = [at for at, statement in enumerate(body) if _targets(statement, call) == names]
    if len({*names}) != 2 or not ends:
        return [], ()
    found: dict[str, ast.Call] = {}
    between: list[str] = []
    for node in reversed([*_flattened(body[: ends[0]]), *call.args[2:]]):
        waiting = [name for name in names if name not in found]
        name, value = _assignment(node)
        if name in waiting and _is_name(value, name):
            continue
        if name in waiting and _child_called(value, me) and _has_one_input(value):
            found[name] = value
            waiting.remove(name)
        if len(found) == 2:
            return [found[name] for name in names], tuple(between)
        parts = list(ast.walk(node))
        if any(_is_name(x, name) for x in parts for name in waiting) or not all(
            _is_harmless(x, me) for x in parts
        ):
            break
        between += filter(None, (_child_called(x, me) for x in parts))
    return [], ()


def _targets(statement: ast.stmt, call: ast.Call) -> list[str] | None:
    match statement:
        case ast.Assign([ast.Tuple(targets)], value) if value is call:
            return [ast.unparse(target) for target in targets]
    return None


def _flattened(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """All that may run, in order."""
    for statement in body:
        if isinstance(statement, ast.If):
            yield statement.test
            yield from _flattened([*statement.body, *statement.orelse])
        else:
            yield statement


def _assignment(node: ast.AST) -> tuple[str | None, Any]:
    """The name and the value of `name = value`, or of `name = value.transpose(1, 2)`."""
    match node:
        case ast.Assign([ast.Name(name)], value):
            match value:
                case ast.Call(
                    ast.Attribute(inner, "transpose"), [ast.Constant(1), ast.Constant(2)], []
                ):
                    return name, inner
            return name, value
    return None, None


def _child_called(node: ast.AST, me: str) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), child)) if owner == me:
            return child
    return None


def _has_one_input(call: ast.Call) -> bool:
    return len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)


def _is_harmless(node: ast.AST, me: str) -> bool:
    """Whether it neither writes to a tensor nor leaves the function."""
    if isinstance(node, ast.Call):
        is_view = isinstance(node.func, ast.Attribute) and node.func.attr in _VIEWS
        return is_view or _child_called(node, me) is not None
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Assign) or not isinstance(node, ast.stmt | ast.Yield)


def _is_name(node: object, name: str | None) -> bool:
    return isinstance(node, ast.Name) and node.id == name
