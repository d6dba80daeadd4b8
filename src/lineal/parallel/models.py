"""`parallelize`. It checks the whole plan first, so a failure changes nothing."""

import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.modules.module import register_module_parameter_registration_hook

from lineal.core.formats import require_choice
from lineal.nn import selection
from lineal.nn.freezing import take_sharded_states
from lineal.nn.module import require_module
from lineal.parallel import adapters, failures
from lineal.parallel.choice import transport_for
from lineal.parallel.replicas import (
    LocalView,
    device_of,
    distributed,
    from_source,
    is_distributed,
    owner_of,
)
from lineal.parallel.sequence import Stretch, blocks_around
from lineal.parallel.sharing import share_inputs
from lineal.parallel.styles import ColumnParallel, RowParallel, Style, require_line
from lineal.parallel.watch import Watch

Model = TypeVar("Model", bound=nn.Module)

ROLES = ("column", "row", "column-gather", "row-split", "per-head", "replicate")
_TRANSFORMERS_ROLES = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "column-gather",
    "rowwise_split_input": "row-split",
    "replicated_with_grad_allreduce": "per-head",
    "embedding_rowwise": "replicate",
}


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, str] | None = None,
    *,
    sequence_parallel: bool = False,
    sequence_dim: int = -2,
    transport: str = "auto",
) -> Model:
    """Shard the linear layers of `model` over `mesh`, in place, and return it.

    Every rank gives the model the same input and gets the same output. All parameters become new
    DTensors with the values of the mesh's first rank, so make the optimizer afterwards. The first
    call checks that the model's code computes the same when it is sharded by this plan.

    Args:
        plan: globs of module names, each with "column" or "row"; "column-gather" and "row-split"
            for a layer without a partner; "per-head" for a module that sees only this rank's
            heads; or "replicate". None uses the model's own `tp_plan`.
        sequence_parallel: also shard the tokens, along `sequence_dim`, from the model's first
            block to its last. The exchanges are then quantized, and overlap the matmuls.
        transport: "auto", "distributed" or "symmetric", for those exchanges.
    """
    require_module(model)
    require_line(mesh)
    root: Any = model
    if hasattr(type(model), "get_base_model"):  # peft's wrapper may be taken off later.
        root = root.get_base_model()
    prefix = next(f"{name}." for name, module in model.named_modules() if module is root)
    roles = _roles(root, plan, prefix)
    sharded = {name: role for name, role in roles.items() if role in ROLES[:4]}
    if not sharded:
        raise ValueError("the plan shards no layer; give it some 'column' and 'row' entries")
    _check_layers(root, sharded, mesh)
    stacks = _stacks(root, sharded) if sequence_parallel else []
    inside = {module for stack in stacks for block in stack for module in block.modules()}
    styles = {
        layer: _style(role, sequence_dim if layer in inside else None, transport)
        for layer, role in ((root.get_submodule(name), role) for name, role in sharded.items())
    }
    sums_gradients = {
        module: role == "per-head"
        for role in ("replicate", "per-head")
        for name in roles
        if roles[name] == role
        for module in root.get_submodule(name).modules()
    }
    if plan is None and not {"row", "row-split"} & {*sharded.values()}:
        warnings.warn(
            f"the model's own tp_plan shards only {', '.join(sharded)}, so every rank holds and "
            "computes all the blocks; pass a plan that gives their linear layers 'column' and "
            "'row', or use fully_shard",
            stacklevel=2,
        )
    if stacks:
        transport_for(mesh.get_group(), device_of(mesh), transport)

    for layer, style in styles.items():
        style._apply(layer, mesh)
    Watch(root, mesh, sequence_dim if stacks else None)
    _replicate(root, mesh, sums_gradients | dict.fromkeys(inside, True))
    root.register_forward_hook(partial(failures.name_cure, sequence_parallel), always_call=True)
    names = adapters.plain_names(root)
    for parent in {names[n].rpartition(".")[0] for n, role in sharded.items() if role == "column"}:
        for module in root.get_submodule(parent).modules():
            if view := owner_of(module, LocalView):
                view.awaits_trial = True
    for stack in stacks:
        Stretch(mesh, sequence_dim).enclose(stack[0], stack[-1])
    share_inputs(root)
    take_sharded_states(root)
    for module in model.modules():
        if root in module.children():
            adapters.keep_hooks(module, root)
    return model


def _roles(model: nn.Module, plan: Mapping[str, str] | None, prefix: str) -> dict[str, str]:
    """The role of each module that has one, by name. A glob may include peft's `prefix`."""
    own = {
        pattern: _TRANSFORMERS_ROLES.get(role, role)
        for pattern, role in (getattr(model, "tp_plan", None) or {}).items()
    }
    names = adapters.plain_names(model)
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if plan is not None and not isinstance(plan, Mapping):
        raise TypeError(f"plan is a {type(plan).__name__}; pass a dict of globs and roles")
    if plan is None and not own:
        raise ValueError(
            f"{type(model).__name__} has no tp_plan; pass a plan such as "
            "{'*.up_proj': 'column', '*.down_proj': 'row'}"
        )
    roles: dict[str, str] = {}
    for pattern, role in (own if plan is None else plan).items():
        if not isinstance(pattern, str):
            raise TypeError(f"plan has the key {pattern!r}; pass globs of module names")
        matches = [
            name
            for name, plain in names.items()
            if fnmatchcase(plain, pattern)
            or (prefix != "." and fnmatchcase(prefix + plain, pattern))
        ]
        if plan is None and role not in ROLES:
            if not matches and not any(fnmatchcase(name, pattern) for name in parameters):
                continue  # One plan serves a family, with and without experts.
            raise ValueError(
                f"the model's own tp_plan makes {pattern!r} {role!r}, which lineal cannot shard; "
                "pass a plan that gives only its linear layers 'column' and 'row'"
            )
        require_choice(f"role for {pattern!r} in the plan:", role, ROLES)
        if not matches and plan is not None:
            raise ValueError(
                f"plan pattern {pattern!r} matches no module; patterns match whole names, such as "
                f"{[*names.values()][-1]!r}, so try a leading '*'"
            )
        for name in matches:
            if roles.setdefault(name, role) != role:
                raise ValueError(f"the plan makes {name} both {roles[name]!r} and {role!r}")
    if plan is None:
        # A head that is tied to the embedding stays whole with it.
        tied = _tied(model)
        return {n: r for n, r in roles.items() if r != "column-gather" or n not in tied}
    # The model knows which modules follow its heads, and their gradients depend on that.
    split = {names[name].rpartition(".")[0] for name, role in roles.items() if role == "column"}
    joined = {names[name].rpartition(".")[0] for name, role in roles.items() if role == "row"}
    for name, plain in names.items():
        parent = plain.rpartition(".")[0]
        wanted = {role for pattern, role in own.items() if fnmatchcase(plain, pattern)}
        if "per-head" in wanted and parent in split:
            roles.setdefault(name, "per-head")
        if "column-gather" in wanted and roles.get(name) == "column" and parent in joined:
            raise ValueError(
                f"the model's own tp_plan needs all the features of {name} on every rank, as for "
                "projections that are stored as one; use 'column-gather' and 'row-split'"
            )
    return roles


def _tied(model: nn.Module) -> set[str]:
    """The names of the modules with a Parameter that another module holds too."""
    holders, modules = selection.holders(model), model.named_modules(remove_duplicate=False)
    return {name for name, m in modules if any(len(holders[id(p)]) > 1 for p in m.parameters())}


def _check_layers(model: nn.Module, roles: dict[str, str], mesh: DeviceMesh) -> None:
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("the model has DTensors already; parallelize once, and before fully_shard")
    names, ranks, tied = adapters.plain_names(model), mesh.size(), _tied(model)
    for name, module in model.named_modules():
        if adapters.is_wrapper(module):
            adapters.require_lora(name, module)
    for name, role in roles.items():
        layer, label = model.get_submodule(name), name or "the model"
        _style(role, None, "auto")._checked(label, layer, mesh)
        if name in tied:
            raise ValueError(f"{label} is tied to another module; leave it out of the plan")
        parent = model.get_submodule(names[name].rpartition(".")[0])
        if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer):
            raise ValueError(f"{type(parent).__name__} reads the weight of {label}; leave it out")
        width, features = getattr(parent, "head_dim", None), getattr(layer, "out_features", 0)
        if role == "column" and isinstance(width, int) and features % (width * ranks):
            raise ValueError(
                f"{label} has {features / width:g} heads, which {ranks} ranks cannot share "
                "equally; use a mesh whose size divides that, or a plan without attention"
            )


def _stacks(model: nn.Module, roles: dict[str, str]) -> list[list[nn.Module]]:
    """The lists of blocks that work on shards of the sequence; else the whole model is one."""
    lists = [blocks_around(model, name) for name in roles]
    stacks = [list(blocks) for blocks in dict.fromkeys(lists) if blocks is not None] or [[model]]
    for stack in stacks:
        if len(set(stack)) < len(stack):
            raise ValueError("the model repeats a block; parallelize without sequence parallelism")
        for block in stack:
            layers = set(block.modules())
            kinds = {role for name, role in roles.items() if model.get_submodule(name) in layers}
            if kinds != {"column", "row"}:
                raise ValueError(
                    f"the plan gives a {type(block).__name__} the roles {sorted(kinds)}, but "
                    "sequence parallelism needs 'column' and 'row', and no others, in every block"
                )
    return stacks


def _style(role: str, sequence_dim: int | None, transport: str) -> Style:
    whole = role not in ("column", "row")
    if role.startswith("column"):
        return ColumnParallel(sequence_dim=sequence_dim, gather_output=whole, transport=transport)
    return RowParallel(sequence_dim=sequence_dim, split_input=whole, transport=transport)


def _replicate(model: nn.Module, mesh: DeviceMesh, sums_gradients: dict[nn.Module, bool]) -> None:
    replicas: dict[nn.Parameter, nn.Parameter] = {}
    wrappers = [module for module in model.modules() if adapters.is_wrapper(module)]
    added = {m for w in wrappers for m in w.modules()} - {w.base_layer for w in wrappers}
    for label, module in model.named_modules():
        for buffer in module.buffers(recurse=False):
            first = buffer if buffer.is_meta else from_source(buffer, 0, mesh).to(buffer.device)
            if first is not buffer and not torch.equal(first, buffer):
                buffer.detach().copy_(first)
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        if parameters and "_sharding" not in vars(module) and module not in added:
            for name, parameter in parameters.items():
                if parameter not in replicas:
                    replicas[parameter] = distributed(parameter, mesh, Replicate())
                setattr(module, name, replicas[parameter])
            LocalView(label, module, sums_gradients.get(module))
    for wrapper in wrappers:
        adapters.adopt(wrapper)


def _refuse_ddp(module: nn.Module, name: str, parameter: Any) -> None:
    """DDP swaps each DTensor for its local tensor, and hides it. This undoes the first swap."""
    layout = getattr(parameter, "_st_info", None)
    if layout is not None and is_distributed(module):
        whole = DTensor(parameter.detach(), layout, requires_grad=False)
        module._parameters = {name: nn.Parameter(whole), **module._parameters}
        raise ValueError(
            "DistributedDataParallel would hide a tensor-parallel model's Parameters from "
            "state_dict and clip_grad_norm_; use FSDP2, as in fully_shard(model, mesh=mesh['dp'])"
        )


register_module_parameter_registration_hook(_refuse_ddp)
