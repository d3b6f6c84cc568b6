"""kfac-pytorch: a preconditioner's state dict, with `layers/<module>/{A,G}` and `damping`."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.layer import Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import whole_number
from kfac_cli.sources.layouts.optimiser import settings
from kfac_cli.sources.layouts.reader import LayoutReader
from kfac_cli.text import join, some

# One of these tells the layout from someone's own dict of layers. Any but `steps` may be absent,
# because the library does not save a hyperparameter that is given as a function.
SIBLINGS = "steps", "damping", "factor_decay", "factor_update_steps"


def find(tree: Node) -> Iterator[Node]:
    """Yield each preconditioner's state dict."""
    for node in tree.holding(*SIBLINGS):
        if any(node["layers"].holding("A", "G")):
            yield node


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each module. A factor that is None is `absent`."""
    root = reader.root
    schedule = RefreshSchedule(
        lags=True,
        step=whole_number(root["steps"]),
        decay=root["factor_decay"].number,
        from_identity=True,
    )
    optimiser_settings = _settings_by_parameter(reader.scope)

    layers = []
    not_computed: list[str] = []
    for node in root["layers"].holding("A", "G"):
        module = root["layers"].path_to(node)
        absent = [join(module, side) for side in "AG" if node[side] and not node[side].content]
        not_computed += absent
        layer = reader.layer(
            module,
            reader.square(node["A"], name=join(module, "A")),
            reader.square(node["G"], name=join(module, "G")),
            absent=tuple(reader.full_name(name) for name in absent),
            schedule=schedule,
            settings=settings(root) | optimiser_settings.get(f"{module}.weight", {}),
        )
        layers.append(layer)
    return _library(root, not_computed), layers


def _library(root: Node, not_computed: list[str]) -> Library:
    """Return the library, with the damping that it records unless that is negative."""
    damping = root["damping"].number
    if damping is not None and damping < 0:
        damping = None
    action = "factors as stored"
    if damping is not None:
        action += f"; it records damping {damping:g}"
    if not_computed:
        action += f"; not computed yet (None): {some(not_computed)}"
    return Library("kfac-pytorch", action, DampingMode.EXACT, damping)


def _settings_by_parameter(file: Node) -> dict[str, dict[str, float]]:
    """Return the settings of each named parameter, in the optimiser that takes the steps."""
    by_parameter = {}
    for optimiser in file.holding("param_groups"):
        for group in optimiser["param_groups"]:
            for name in group["param_names"]:
                by_parameter[str(name.value)] = settings(group)
    return by_parameter
