"""Run a model, forward and backward, so that neither it nor its inputs show a trace of that."""

import copy
import random
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_CONTAINERS = (list, dict, OrderedDict, defaultdict)


@contextmanager
def isolated(model: nn.Module, *inputs: Any, **named: Any) -> Iterator[Callable[[], Any]]:
    """Gives the call of `model` on copies of the inputs, eager and with autograd on.

    No Parameter asks for a gradient. Whatever happens in this scope to the modules' attributes,
    hooks and buffers, and to the random state, is undone.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # It is slow to import, and then nothing is compiled.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        # For Parameters without gradients, nn.Transformer takes a path that has no backward.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        undo.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        torch.backends.mha.set_fastpath_enabled(False)
        _keep_random_state(model, undo)
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.is_inference():
                undo.callback(parameter.requires_grad_)
                parameter.requires_grad_(False)
        copies: dict[int, Any] = {id(module): module for module in model.modules()}
        for module in model.modules():
            _lend(vars(module), copies, undo)
        inputs, named = tree_map(lambda item: _copied(item, copies), (inputs, named))
        yield lambda: model(*inputs, **named)


def _keep_random_state(model: nn.Module, undo: ExitStack) -> None:
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        undo.callback(numpy.random.set_state, numpy.random.get_state())


def _lend(item: Any, copies: dict[int, Any], undo: ExitStack) -> Any:
    """`item` with copies of its tensors. Lists and dicts stay the objects that they are, since
    other code may refer to them, and get their contents back."""
    if id(item) in copies:
        return copies[id(item)]
    if isinstance(item, nn.Parameter):
        # Autograd cannot save a tensor that was made in inference mode.
        return _copied(item, copies).requires_grad_(False) if item.is_inference() else item
    if isinstance(item, Tensor):
        return _copied(item, copies)
    if isinstance(item, tuple):
        parts = [_lend(part, copies, undo) for part in item]
        if any(new is not old for new, old in zip(parts, item, strict=True)):
            return getattr(item, "_make", type(item))(parts)
    elif type(item) in _CONTAINERS:
        copies[id(item)], contents = item, item.copy()
        undo.callback(item.extend if isinstance(item, list) else item.update, contents)
        undo.callback(item.clear)
        for key, part in enumerate(contents) if isinstance(item, list) else contents.items():
            item[key] = _lend(part, copies, undo)
    return item


def _copied(item: Any, copies: dict[int, Any]) -> Any:
    try:
        with _Detaching():
            return copy.deepcopy(item, copies)
    except TypeError:  # A lock or a file, say, which holds no values of the batch.
        return item


class _Detaching(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a history, such as the keys in a cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().requires_grad_(args[0].requires_grad).clone()
        return func(*args, **kwargs or {})
