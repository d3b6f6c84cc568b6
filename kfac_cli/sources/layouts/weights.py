"""The model's weights in a Snapshot, and the block that each belongs to."""

import re
from collections import defaultdict

from kfac_cli.model.layer import Entry, Layer, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.sources.layouts.models import COPY, WRAPPER

# What may stand between the top of a checkpoint and a parameter's own name.
HOME = re.compile(r"((\w*model\w*|params|state_dict|weights|net\w*)[/.])*", re.I)


def weights_of(snapshot: Snapshot) -> tuple[dict[Layer, Entry], dict[str, Entry]]:
    """The weights that have a block, and the others by their names in the model."""
    lone = [block.covariances[0] for block in snapshot.layers if block.weight]
    held = {entry.name: entry for entry in (*snapshot.others, *snapshot.auxiliary, *lone)}
    names, by_name = dict[Entry, str](), defaultdict[str, set[Entry]](set)
    for entry in held.values():
        if (
            entry.role is Role.WEIGHT
            and not COPY.search(entry.name)
            and not entry.name.startswith("velocities")
        ):
            path, home = entry.name.replace("/", "."), HOME.match(entry.name)
            names[entry] = WRAPPER.sub("", path[home.end() if home else 0 :])
            for start in [0, *(dot.end() for dot in re.finditer(r"\.", path))][:4]:
                by_name[path[start:]].add(entry)
    found = {}
    for block in snapshot.layers:
        endings = ("", ".weight", ".kernel") if block.model_name else ()
        fitting = {x for end in endings for x in by_name.get(f"{block.model_name}{end}", ())}
        fitting = {
            x for x in fitting if len(fitting) == 1 or names[x].startswith(block.model_name or "")
        }
        if weight := held.get(block.parameter) or (fitting.pop() if len(fitting) == 1 else None):
            found[block] = weight
    taken = set(found.values())
    return found, {name: entry for entry, name in names.items() if entry not in taken}
