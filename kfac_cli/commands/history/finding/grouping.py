"""Puts together the files of one checkpoint, such as `model_400.pt` and `optim_400.pt`."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.commands.history.finding.contents import Contents, Inspector
from kfac_cli.commands.history.finding.folders import DEEPSPEED, Item
from kfac_cli.commands.history.finding.names import AVERAGE, FILLER, OPTIMISER, WEIGHTS, Name, parse
from kfac_cli.model.store import Address, Bundle
from kfac_cli.report.remarks import Remark, Skipped
from kfac_cli.sources.formats.folders.sharded import INDEX
from kfac_cli.text import stem


class Save(NamedTuple):
    """A candidate, with what is known of it from where it lies."""

    candidate: Candidate
    name: Name
    home: str = ""  # the folder in which it lies with the other checkpoints of its run
    items: Sequence[Item] = ()  # its files or folders. The first gives it its name
    is_demanded: bool = False  # the user named it alone, so it must be a checkpoint

    @classmethod
    def of(cls, item: Item, inner_name: str) -> "Save":
        """Return the save that is just `item`. `inner_name` is the `:NAME` of its address."""
        text = f"{item.path}:{inner_name}" if inner_name else item.path
        files = tuple(file.path for file in item.files())
        candidate = Candidate(Address(text, item.path, inner_name), text, files=files)
        if any(DEEPSPEED.fullmatch(child.title) for child in item.children):
            names = {child.title: _name_in_folder(child) for child in item.children}
            candidate = candidate._replace(bundle=Bundle(item.path, names))
        location = _locate(item)
        return cls(candidate, location.name, location.home, [item])

    @property
    def family(self) -> Hashable:
        """What its name shares with those of the other checkpoints of its run."""
        return self.name.tag, bool(self.name.place)


class _Location(NamedTuple):
    home: str
    name: Name  # its own, or that of the checkpoint's folder in which it lies
    folders: tuple[str, ...]  # the kinds of those between `home` and it


def _locate(item: Item) -> _Location:
    """Return where `item` lies, past any folder such as `optim/` or `rank0/` that sorts parts."""
    folder = os.path.dirname(item.path.rstrip("/"))
    above = parse(os.path.basename(folder))
    if above.is_marked and not item.name.place and not item.name.label:
        return _Location(os.path.dirname(folder), above, ())
    is_rank = bool(above.kind) and not above.words
    is_part = len(above.words) == 1 and (above.has(WEIGHTS) or above.has(OPTIMISER))
    if item.name.place and not above.place and (is_rank or is_part):
        return _Location(os.path.dirname(folder), item.name, (above.kind,))
    return _Location(folder, item.name, ())


def _name_in_folder(child: Item) -> str:
    """Return what the arrays of `child` go by, with no step in it."""
    if DEEPSPEED.fullmatch(child.title):
        return "global_step"
    return child.title if child.is_folder else stem(child.title)


def part_name(item: Item) -> str:
    """Return what `item` is called in every checkpoint that has it, such as `optim_rank0`."""
    kinds = [*_locate(item).folders, item.name.kind]
    return "_".join(dict.fromkeys(kind for kind in kinds if kind)) or "checkpoint"


def grouped(
    items: Sequence[Item], inner_name: str, inspector: Inspector
) -> tuple[list[Save], list[Remark]]:
    """Return the saves that `items` make up, and remarks on the items that are part of none."""
    by_place: defaultdict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        home, name, _ = _locate(item)
        # With no number to share, files belong together only if they are named alike.
        is_loose = not name.place and not item.title.endswith(".npy")
        by_place[home, name.place, name.label, name.tag if is_loose else ""].append(item)

    splitter = _Splitter(inspector)
    groups = [group for together in by_place.values() for group in splitter.split(together)]
    # A file that is alone at one step must list its arrays as it does where it has company.
    in_company = {part_name(x) for group in groups if len(_with_arrays(group)) > 1 for x in group}
    has_optimiser_files = any(x.name.has(OPTIMISER) for group in groups for x in group[1:])
    saves = []
    for group in groups:
        save = Save.of(group[0], inner_name)
        if len(group) > 1 or part_name(group[0]) in in_company:
            save = _bundled(save, group, in_company, has_optimiser_files)
        saves.append(save)
    return saves, splitter.remarks


def _with_arrays(items: Sequence[Item]) -> list[Item]:
    return [item for item in items if not item.is_record]


def _bundled(save: Save, group: list[Item], in_company: set[str], is_model: bool) -> Save:
    """Return `save` with all the items of `group`.

    With `is_model`, its first item goes by `model`, where an optimiser's file looks for names.
    """
    first = group[0]
    folder = os.path.commonpath([os.path.dirname(item.path.rstrip("/")) for item in group])
    names = {os.path.relpath(item.path, folder or "."): part_name(item) for item in group}
    first_path = next(iter(names))
    if part_name(first) not in in_company:
        names[first_path] = ""
    elif is_model and "model" not in names[first_path] and not first.name.has(OPTIMISER):
        names[first_path] = f"model_{names[first_path]}"
    files = tuple(file.path for item in group for file in item.files())
    candidate = save.candidate._replace(files=files, bundle=Bundle(folder, names))
    # Files with no step in their names can be resumed from only as their folder.
    if not first.name.place and not first.name.label and _fills(folder, group):
        inner_name = candidate.source.name
        text = f"{folder}:{inner_name}" if inner_name else folder
        candidate = candidate._replace(source=Address(text, folder, inner_name), text=text)
    return save._replace(candidate=candidate, items=group)


def _fills(folder: str, group: Sequence[Item]) -> bool:
    """Return whether `group` is several files, and `folder` has no other arrays and no run."""
    if not folder or len(_with_arrays(group)) < 2:
        return False
    titles = {item.title for item in group}
    others = [Item(os.path.join(folder, x)) for x in os.listdir(folder) if x not in titles]
    return not any(item.is_array_file or item.name.place for item in others)


class _Splitter:
    """Tells the parts of one checkpoint from two checkpoints that have the same step."""

    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector
        self.remarks: list[Remark] = []
        self._by_kind: dict[str, Contents] = {}  # one file of a kind speaks for all

    def split(self, items: list[Item]) -> list[list[Item]]:
        """Return the checkpoints among `items` of one step. Each starts with its weights."""
        bodies = [x for x in _with_arrays(items) if not x.name.is_accessory]
        if not bodies:
            for item in items:
                self._skip(item, "it is part of no checkpoint.")
            return []
        mains = [x for x in bodies if not x.name.has(OPTIMISER) and not x.name.has(AVERAGE)]
        if len({item.name.words for item in mains}) > 1:
            items = self._without_bystanders(items, mains)
            mains = [item for item in mains if item in items]
        if self._has_rivals(mains):
            return _apart(mains, items)
        if len({(part_name(item), item.is_folder) for item in bodies}) < len(bodies) and not mains:
            return _apart(bodies, items)
        first = min(mains or bodies, key=_precedence)
        # An index stands for all the shards of the weights.
        first = next((item for item in items if INDEX.search(item.title)), first)
        return [[first, *(item for item in items if item is not first)]]

    def _without_bystanders(self, items: list[Item], mains: list[Item]) -> list[Item]:
        """Return `items` less those, such as samples, that only share a checkpoint's step."""
        bystanders = []
        for item in mains:
            is_part = item.name.has(WEIGHTS) or (item.name.has(FILLER) and not item.name.tag)
            contents = self._contents(item)
            if contents and not contents.is_checkpoint and not is_part:
                bystanders.append(item)
        if len(bystanders) == len(mains):
            return items
        for item in bystanders:
            self._skip(item, "it holds no weights, no optimiser's state and no factors.")
        return [item for item in items if item not in bystanders]

    def _has_rivals(self, mains: list[Item]) -> bool:
        """Return whether two of `mains` hold the same model, and are not its ranks or shards."""
        if len({part_name(item) for item in mains}) < len(mains):
            return True
        by_words = {item.name.words: item for item in mains}
        if len(by_words) < 2:
            return False
        listings = filter(None, map(self._contents, by_words.values()))
        outlines = [contents.outline for contents in listings if contents.is_checkpoint]
        return len(set(outlines)) < len(outlines)

    def _contents(self, item: Item) -> Contents | None:
        kind = item.name.kind
        if kind not in self._by_kind:
            contents = self.inspector.readable(Save.of(item, "").candidate)
            if contents is None:
                return None
            self._by_kind[kind] = contents
        return self._by_kind[kind]

    def _skip(self, item: Item, reason: str) -> None:
        self.remarks.append(Skipped(item.path, None, reason))


def _precedence(item: Item) -> tuple[bool, bool, str]:
    """Return a key that is least for the item that most likely has the weights."""
    return not item.name.has(WEIGHTS), item.name.has(OPTIMISER), part_name(item)


def _apart(rivals: list[Item], items: list[Item]) -> list[list[Item]]:
    """Return a group for each of `rivals`, with those other `items` that are named as it is."""
    others = [item for item in items if item not in rivals]
    groups = []
    for rival in sorted(rivals, key=_precedence):
        own = [item for item in others if item.name.tag == rival.name.tag]
        others = [item for item in others if item not in own]
        groups.append([rival, *own])
    groups[0] += others
    return groups
