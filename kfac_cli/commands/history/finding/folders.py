"""Lists what lies under a folder, and tells a checkpoint's folder from one that holds a run."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from kfac_cli.commands.history.finding.names import Name, is_record, may_hold_arrays, parse
from kfac_cli.limits import require_nesting
from kfac_cli.sources.formats.foreign import ARRAY_EXTENSIONS

# What a library writes into the folder of one checkpoint.
SIGNATURE = re.compile(
    r"\.metadata(\.json)?|.*\.distcp"  # PyTorch's distributed checkpoints, and OLMo-core
    r"|_METADATA|_CHECKPOINT_METADATA|orbax\.checkpoint|manifest\.ocdbt"  # Orbax and Levanter
    r"|trainer_state\.json|random_states_\d+\.pkl"  # the Trainer and accelerate
    r"|.*model_states\.pt|mp_rank_\d+(_\d+)*"  # DeepSpeed and Megatron
    r"|.*_sharded|(activation|gradient)_\w+\.safetensors"  # bergson and kronfluence
)
# DeepSpeed's folder, which the Trainer puts inside its own.
DEEPSPEED = re.compile(r"global_step\d+")


@dataclass(eq=False)
class Item:
    """A file, or a folder with all that lies under it."""

    path: str
    is_folder: bool = False
    children: list["Item"] = field(default_factory=list)
    error: OSError | None = None  # why a folder could not be listed

    @cached_property
    def title(self) -> str:
        """The last part of its path."""
        return os.path.basename(os.path.abspath(self.path))

    @cached_property
    def name(self) -> Name:
        """What its title means."""
        return parse(self.title)

    @property
    def is_record(self) -> bool:
        """Whether it is a JSON file."""
        return not self.is_folder and is_record(self.title)

    @property
    def is_array_file(self) -> bool:
        """Whether it is a file whose extension says that it holds arrays."""
        return not self.is_folder and bool(ARRAY_EXTENSIONS.search(self.title))

    @cached_property
    def is_signed(self) -> bool:
        """Whether it holds a file that libraries write into the folder of one checkpoint."""
        return any(SIGNATURE.fullmatch(child.title) for child in self.children)

    def files(self) -> Iterator["Item"]:
        """Yield every file under it, or itself if it is one."""
        if not self.is_folder:
            yield self
        for child in self.children:
            yield from child.files()


def listed(path: str, ancestors: tuple[str, ...] = ()) -> Item:
    """Return the file or folder at `path`. A link back to one of `ancestors` is left empty."""
    if not os.path.isdir(path):
        return Item(path)
    folder = Item(path, is_folder=True)
    real_path = os.path.realpath(path)
    if real_path in ancestors:
        return folder
    require_nesting(len(ancestors))
    try:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError as error:
        folder.error = error
        return folder
    for entry in entries:
        if not os.path.isdir(entry):
            folder.children.append(Item(entry.path))
        elif not entry.name.startswith("."):
            folder.children.append(listed(entry.path, (*ancestors, real_path)))
    return folder


def is_one_checkpoint(folder: Item, is_given: bool = False) -> bool:
    """Return whether all under `folder` is one checkpoint.

    A folder that `is_given` alone is more likely a run, so a bare number in its name, as in
    `run3`, says nothing.
    """
    name = folder.name
    inside = list(_named_inside(folder))
    if folder.is_signed:
        # The Trainer leaves its last model and record beside the checkpoints.
        others = [item for item in inside if not DEEPSPEED.fullmatch(item.title)]
        return not _has_series(others, marked_only=True) and (
            name.is_marked or not any(item.name.is_marked for item in others)
        )
    if _has_series(inside):
        return False
    if name.is_marked:
        return True
    if any(item.name.is_marked or item.name.label for item in inside):
        return False
    if is_given:
        return False
    holds_checkpoints = any(item.is_folder and item.title.isdecimal() for item in inside)
    return bool(name.place or name.label) and not holds_checkpoints


def _named_inside(folder: Item) -> Iterator[Item]:
    """Yield what under `folder` may be a checkpoint. One that is signed is not looked into."""
    for child in folder.children:
        if child.is_folder:
            yield child
            if not child.is_signed:
                yield from _named_inside(child)
        elif child.is_array_file or (child.name.is_marked and may_hold_arrays(child.title)):
            yield child


def _has_series(items: list[Item], marked_only: bool = False) -> bool:
    """Return whether some of `items` have one name but for a number that is a place in a run."""
    places: defaultdict[str, set[tuple[int, ...]]] = defaultdict(set)
    for item in items:
        name = item.name
        # A dump has a .npy file for each layer, and layers are numbered too.
        is_numbered = bool(name.place) and not marked_only and not item.title.endswith(".npy")
        if name.is_marked or is_numbered:
            seen = places[name.kind]
            seen.add(name.place)
            if name.is_marked and len(seen) > 1:
                return True
    # Bare numbers that count up from 0 or 1 are those of ranks, or of several models.
    return any(len(seen) > 1 and max(seen)[-1] > len(seen) for seen in places.values())
