"""Lists the optimisers of torch.optim, pytorch_optimizer, timm and HeavyBall, and common variants.

A library is imported only when its list is asked for.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

STEPS = 180


class Recipe(NamedTuple):
    """One run. `build(parameters, lr=rate)` returns its optimiser."""

    name: str
    build: Callable[..., Optimizer]
    dtype: torch.dtype = torch.float32
    one_cycle: bool = False  # OneCycleLR cycles the rate, and beta1 or the momentum
    takes_model: bool = False  # `build` takes the network in place of its parameters


def optimizer_classes(module: Any) -> Iterator[tuple[str, type[Optimizer]]]:
    """Yield the name and the class of each optimiser that `module` exports."""
    for name, value in sorted(vars(module).items()):
        if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer:
            yield name, value


def variants(name: str, build: Callable[..., Optimizer]) -> Iterator[Recipe]:
    """Yield the common departures from the defaults of an optimiser that takes two betas."""
    yield Recipe(f"{name}-equal_betas", partial(build, betas=(0.95, 0.95)))
    yield Recipe(f"{name}-beta1_0", partial(build, betas=(0.0, 0.999)))
    yield Recipe(f"{name}-beta2_95", partial(build, betas=(0.9, 0.95)))
    yield Recipe(f"{name}-one_cycle", build, one_cycle=True)
    yield Recipe(f"{name}-bfloat16", build, dtype=torch.bfloat16)


def torch_recipes() -> Iterator[Recipe]:
    """Yield the runs of torch.optim."""
    optim = torch.optim
    for name, build in optimizer_classes(optim):
        if build is optim.LBFGS:  # by default it takes 20 steps on each batch
            yield Recipe(name, partial(build, max_iter=1, history_size=5))
            continue
        yield Recipe(name, build)
    for build in optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax:
        yield from variants(build.__name__, build)
    yield Recipe("Adam-amsgrad", partial(optim.Adam, amsgrad=True))
    yield Recipe("AdamW-amsgrad", partial(optim.AdamW, amsgrad=True))
    yield Recipe("SGD-momentum", partial(optim.SGD, momentum=0.9))
    yield Recipe("SGD-nesterov", partial(optim.SGD, momentum=0.9, nesterov=True))
    yield Recipe("SGD-one_cycle", partial(optim.SGD, momentum=0.9), one_cycle=True)
    yield Recipe("RMSprop-momentum", partial(optim.RMSprop, momentum=0.9))
    yield Recipe("RMSprop-centered", partial(optim.RMSprop, momentum=0.9, centered=True))
    yield Recipe("Muon-bfloat16", optim.Muon, dtype=torch.bfloat16)


def pytorch_optimizer_recipes() -> Iterator[Recipe]:
    """Yield the runs of pytorch_optimizer."""
    import pytorch_optimizer as library

    for name in library.get_supported_optimizers():
        build = library.load_optimizer(name)
        if build is torch.optim.LBFGS:  # among the runs of torch.optim
            continue
        if build is library.Ranger21:  # it schedules its own rate
            yield Recipe("Ranger21", partial(build, num_iterations=STEPS))
            continue
        yield Recipe(build.__name__, build, takes_model=build is library.AdamMini)
    for build in library.SOAP, library.StableAdamW, library.Lamb:
        yield from variants(build.__name__, build)
    yield Recipe("AdaBelief-amsgrad", partial(library.AdaBelief, ams_bound=True))


def timm_recipes() -> Iterator[Recipe]:
    """Yield the runs of timm, under the names that its factory takes."""
    import timm.optim as library

    for name in library.list_optimizers():
        yield Recipe(name, partial(library.create_optimizer_v2, opt=name))
    yield from variants("nadamw", library.NAdamW)
    yield Recipe("lookahead_adamw", partial(library.create_optimizer_v2, opt="lookahead_adamw"))


def heavyball_recipes() -> Iterator[Recipe]:
    """Yield the runs of HeavyBall."""
    import heavyball as library

    library.utils.compile_mode = None
    for name, build in optimizer_classes(library):
        yield Recipe(name, build)
    for build in library.AdamW, library.SOAP:
        yield from variants(build.__name__, build)


LIBRARIES = {
    "torch": torch_recipes,
    "timm": timm_recipes,
    "pytorch_optimizer": pytorch_optimizer_recipes,
    "heavyball": heavyball_recipes,
}
