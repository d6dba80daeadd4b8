"""A pre-norm block, whose two additions run inside the kernels of its children.

    h = x + attention(norm(x), ...)
    y = h + mlp(norm(h))

The proof covers only the block's own forward. Each call looks at the children as they are then,
and calls any whose unit cannot stand in for it.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from lineal.model.fusion.kinds import has_state, holds_linear, looks_like_norm
from lineal.model.fusion.outside import only_calls
from lineal.model.fusion.tracing import Ref, Trace, plain_forward, unwrapped
from lineal.model.fusion.units import unit_for_call
from lineal.nn.hooks import has_global_hooks, is_hooked, is_ordinary
from lineal.nn.mlp import Mlp
from lineal.nn.norm import Norm

_NORMED, _REST = "<normed>", "<rest>"
"""Names that no argument has: the first norm's result, and all that `**kwargs` may hold."""


class Signature(NamedTuple):
    """That of the block's forward. Binding by `inspect` would take longer than fusing saves."""

    positional: tuple[str, ...]
    named: frozenset[str]
    defaults: dict[str, Any]
    has_rest: bool
    refused: frozenset[str]
    """Keywords that a decorator renames, or that attention would get twice."""

    def bind(self, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any] | None:
        """The arguments that have a name, and the rest. None leaves it to the own forward."""
        given, rest = dict(zip(self.positional, args, strict=False)), {}
        if len(args) > len(given):
            return None
        for key, value in kwargs.items():
            if key in self.named and key not in given:
                given[key] = value
            elif self.has_rest and key not in self.refused and key not in given:
                rest[key] = value
            else:
                return None
        given = self.defaults | given
        return (given, rest) if len(given) == len(self.named) else None


class Handover(NamedTuple):
    """The names of what attention is called with."""

    positional: tuple[str, ...]
    keywords: dict[str, str]
    constants: dict[str, Any]
    passes_rest: bool
    takes_first: bool
    """Attention returns a tuple."""

    def call(self, attention: Any, normed: Any, given: dict[str, Any], rest: Any) -> Any:
        values = {**given, **self.constants, _NORMED: normed}
        result = attention(
            *[values[name] for name in self.positional],
            **{key: values[name] for key, name in self.keywords.items()},
            **(rest if self.passes_rest else {}),
        )
        return result[0] if self.takes_first else result


class Branch(NamedTuple):
    """The names of some children."""

    norm: str
    body: str
    after: tuple[str, ...]
    """Those that take the body's result in turn, such as a dropout or a second norm."""


class Block(NamedTuple):
    signature: Signature
    handover: Handover
    attention: Branch
    mlp: Branch
    children: frozenset[str]

    def obstacle(self, module: nn.Module) -> str | None:
        if has_global_hooks():
            return "a hook is registered for all modules"
        if not module._modules.keys() >= self.children:
            return "a child is gone; call lineal.fuse again"
        return None

    def norm_obstacle(self, module: nn.Module) -> str | None:
        """Why the second norm cannot add the first residual."""
        norm = module.get_submodule(self.mlp.norm)
        unit = unit_for_call(norm)
        if isinstance(unit, str):
            return f"{self.mlp.norm} {unit}"
        return unit.obstacle(norm) and f"{self.mlp.norm} runs its own forward"

    def run(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The module's result, or None if this call needs its own forward."""
        bound = self.signature.bind(args, kwargs)
        if bound is None or self.obstacle(module) is not None:
            return None
        x = bound[0][self.signature.positional[0]]
        # A sum keeps other strides of its first term, and the proof does not say which is first.
        if not (is_ordinary(x) and x.is_contiguous()):
            return None
        children: Any = module._modules
        hidden, stream = _normed(children[self.attention.norm], x, None)
        hidden = self.handover.call(children[self.attention.body], hidden, *bound)
        for child in _at_work(children, self.attention.after):
            hidden = child(hidden)
        hidden, stream = _normed(children[self.mlp.norm], stream, hidden)
        mlp, after = children[self.mlp.body], _at_work(children, self.mlp.after)
        if not after and type(unit := unit_for_call(mlp)) is Mlp and is_ordinary(hidden):
            y = unit.run(mlp, hidden, stream)
            if y is not None:
                return y
        for child in (mlp, *after):
            hidden = child(hidden)
        return stream + hidden


def _normed(norm: nn.Module, x: Any, addend: Any) -> tuple[Any, Any]:
    """The norm of `x + addend`, and that sum."""
    unit = unit_for_call(norm)
    results = unit.run_on_stream(norm, x, addend) if type(unit) is Norm else None
    if results is not None:
        return results
    stream = x if addend is None else x + addend
    return norm(stream), stream


def _at_work(children: dict[str, nn.Module], names: tuple[str, ...]) -> list[nn.Module]:
    return [children[name] for name in names if not _is_idle(children[name])] if names else []


def _is_idle(child: nn.Module) -> bool:
    drops_nothing = type(child) is nn.Dropout and not (child.p and child.training)
    return (drops_nothing or type(child) is nn.Identity) and not is_hooked(child)


def bodies_of(module: nn.Module) -> list[nn.Module]:
    """If it looks like a block, the children that may be its attention and its MLP."""
    children = list(module.children())
    if sum(map(looks_like_norm, children)) < 2:
        return []
    bodies = [x for x in children if has_state(x) and not (looks_like_norm(x) or holds_linear(x))]
    is_stack = any(bodies_of(each) for body in bodies for each in body.modules())
    return [] if len(bodies) < 2 or is_stack else bodies


def find_block(module: nn.Module) -> Block | str | None:
    """Or why it is none, or None if it does not look like one."""
    if not bodies_of(module):
        return None
    forward, renamed = unwrapped(plain_forward(module))
    if not only_calls(forward, module._modules.keys()):
        return "its forward has a branch, or uses more than its children and its arguments"
    signature = _signature(forward)
    inputs = [*signature.named, *[_REST] * signature.has_rest]
    trace = Trace(module, lambda _: True, inputs=inputs)
    if trace.failure is not None:
        return f"its forward {trace.failure}"
    for handover, first, second in _readings(trace):
        names = frozenset(name for each in (first, second) for name in (*each[:2], *each.after))
        refused = frozenset([*renamed, *handover.keywords])
        block = Block(signature._replace(refused=refused), handover, first, second, names)
        has_norms = all(looks_like_norm(getattr(module, each.norm)) for each in (first, second))
        if has_norms and signature.positional and trace.equals(partial(_formula, trace, block)):
            return block
    return "its forward is not x + attention(norm(x)) and then h + mlp(norm(h))"


def _signature(forward: Any) -> Signature:
    _, *parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return Signature(
        tuple(p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD),
        frozenset(p.name for p in named),
        {p.name: p.default for p in named if p.default is not p.empty},
        any(p.kind is p.VAR_KEYWORD for p in parameters),
        frozenset(),
    )


def _readings(trace: Trace) -> Iterator[tuple[Handover, Branch, Branch]]:
    """Each way to divide the calls, in their order, between the two branches."""
    calls = [ref for ref in trace.order if trace.steps[ref.number].operation == "call"]
    paths = [trace.steps[ref.number].arguments[0] for ref in calls]
    names = tuple(path[-1] for path in paths)
    if len(calls) < 4 or any(trace.keywords[path] for path in (paths[0], *paths[2:])):
        return
    known: dict[Ref, str] = {x._ref: name for name, x in trace.inputs.items()} | {calls[0]: _NORMED}
    values = trace.steps[calls[1].number].arguments[1:]
    constants = {repr(x): x for x in values if x is None or isinstance(x, int | float)}
    sources = [known.get(x, repr(x)) for x in values]
    if not {*sources} <= {*known.values(), *constants}:
        return
    count = len(sources) - len(trace.keywords[paths[1]])
    keywords = dict(zip(trace.keywords[paths[1]], sources[count:], strict=True))
    passes_rest = keywords.pop(_REST, None) is not None
    takes_first = bool(trace.arguments_of(Tensor.__getitem__))
    handover = Handover(tuple(sources[:count]), keywords, constants, passes_rest, takes_first)
    for at in range(2, len(names) - 1):
        first, second = (Branch(part[0], part[1], part[2:]) for part in (names[:at], names[at:]))
        yield handover, first, second


def _formula(trace: Trace, block: Block) -> Any:
    def call(name: str, *args: Any, **kwargs: Any) -> Any:
        return trace.record("call", ((name,), *args, *kwargs.values()))

    def attention(*args: Any, **kwargs: Any) -> Any:
        result = call(block.attention.body, *args, **kwargs)
        if len(trace.arguments_of(Tensor.__getitem__)) == 2:
            _, _ = result
        return result

    x, rest = trace.inputs[block.signature.positional[0]], {_REST: trace.inputs.get(_REST)}
    hidden = block.handover.call(attention, call(block.attention.norm, x), trace.inputs, rest)
    for name in block.attention.after:
        hidden = call(name, hidden)
    hidden = stream = x + hidden
    for name in (block.mlp.norm, block.mlp.body, *block.mlp.after):
        hidden = call(name, hidden)
    return stream + hidden
