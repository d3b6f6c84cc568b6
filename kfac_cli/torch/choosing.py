"""Chooses the modules of a model that the recorder watches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kfac_cli.errors import InvalidParameterError, NothingFoundError
from kfac_cli.globs import Globs, Names, selects, unmatched
from kfac_cli.model.recording import COMPILED, ROOT
from kfac_cli.text import nearest
from kfac_cli.torch.modules import own_parameters, recorded_class

# Their linear layers see the input as it comes, in whichever order `batch_first` says.
TRANSFORMER_LAYERS = torch.nn.TransformerEncoderLayer, torch.nn.TransformerDecoderLayer


class ChosenModule(NamedTuple):
    """A module with parameters that the user's globs cover."""

    name: str
    module: Any
    sequence_first: bool  # whether its input is known to be [T, N, ...]
    tied: list[str]  # the other modules that have its weight or its bias


def choose_modules(
    model: Any, select: Sequence[str], exclude: Sequence[str], sequence_first: Sequence[str]
) -> list[ChosenModule]:
    """Return the modules that the globs choose, less those with nothing to record, like a ReLU.

    Raise if a glob of `select` or `sequence_first` matches no module.
    """
    modules = {name: module for module, name in module_names(model).items()}
    for glob in unmatched((*select, *sequence_first), [Names([name]) for name in modules]):
        raise NothingFoundError(f"no module matches {glob!r}.{nearest(glob, modules)}")

    globs = Globs(select, exclude)
    tied = _tied_modules(modules)
    known_sequence_first = _sequence_first_linears(model)
    chosen = []
    for name, module in modules.items():
        names = Names([name])
        if globs.cover(names) and (recorded_class(module) or own_parameters(module)):
            is_named = any(selects(glob, names) for glob in sequence_first)
            is_sequence_first = is_named or module in known_sequence_first
            chosen.append(ChosenModule(name, module, is_sequence_first, tied[name]))
    return chosen


def uncompiled(model: Any) -> Any:
    """Return the model that `torch.compile` was given, or `model` itself. Raise if it is none."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidParameterError(f"model is a {type(model).__name__}, not a torch.nn.Module.")
    return dict(model.named_children()).get(COMPILED, model)


def module_names(model: Any) -> dict[Any, str]:
    """Return each module's name, less what `torch.compile` adds. The model is called `model`.

    A compiled part and its wrapper have one name, and the part comes later.
    """
    paths = {module: path for path, module in model.named_modules()}
    root = f"{ROOT}_" if ROOT in paths.values() else ROOT
    names = {}
    for module, path in paths.items():
        names[module] = ".".join(part for part in path.split(".") if part != COMPILED) or root
    return names


def _tied_modules(modules: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return, for each module's name, the names of the others that share a parameter with it."""
    owners: dict[Any, list[str]] = defaultdict(list)
    for name, module in modules.items():
        for parameter in own_parameters(module).values():
            owners[parameter].append(name)
    tied = {}
    for name, module in modules.items():
        sharing = []
        for parameter in own_parameters(module).values():
            sharing += owners[parameter]
        tied[name] = [other for other in dict.fromkeys(sharing) if other != name]
    return tied


def _sequence_first_linears(model: Any) -> set[Any]:
    """Return the linear layers of PyTorch's own transformer layers with batch_first=False."""
    linears = set()
    for module in model.modules():
        if isinstance(module, TRANSFORMER_LAYERS) and not module.self_attn.batch_first:
            linears |= {module.linear1, module.linear2}
    return linears
