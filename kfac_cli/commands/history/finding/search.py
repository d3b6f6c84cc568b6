"""Turns the folders, globs and files that the user gave into the saves that they hold."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.commands.history.finding.contents import Inspector
from kfac_cli.commands.history.finding.folders import Item, is_one_checkpoint, listed
from kfac_cli.commands.history.finding.grouping import Save, grouped
from kfac_cli.commands.history.finding.names import UNFINISHED, may_hold_arrays, parse
from kfac_cli.errors import InvalidParameterError, KfacError
from kfac_cli.model.store import Address
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.sources.formats.address import STDIN, resolve
from kfac_cli.sources.formats.binary.files import cause
from kfac_cli.sources.opening import Source, spread
from kfac_cli.text import natural


def search(sources: Sequence[Source], inspector: Inspector) -> tuple[list[Save], list[Remark]]:
    """Return all in `sources` that may be a checkpoint, and remarks on what is passed over."""
    if not sources:
        raise InvalidParameterError("give a run's folder, or its checkpoints.")
    given = list(spread(sources))
    if len(given) == 1 and _is_list_of_checkpoints(given[0]):
        given = list(cast(Sequence[Source], given[0]))
    saves: list[Save] = []
    addresses: list[Address] = []
    collector = _Collector()
    for position, source in enumerate(given):
        if not isinstance(source, str | os.PathLike):
            candidate = Candidate(source, f"<checkpoint {position}>", step=position)
            saves.append(Save(candidate, parse(""), is_demanded=True))
            continue
        try:
            addresses += resolve(os.fspath(source))
        except KfacError as error:
            if len(given) == 1:
                raise
            collector.remarks.append(Message("error", error.text))
            collector.remarks.append(Skipped(os.fspath(source), None, error.text))
    if any(address.path == STDIN for address in addresses):
        raise InvalidParameterError("a run cannot be piped in. Give its folder.")

    if len(given) == len(addresses) == 1:
        [address] = addresses
        item = listed(address.path)
        if not item.is_folder or is_one_checkpoint(item, is_given=True):
            return [Save.of(item, address.name)._replace(is_demanded=True)], []
        collector.look_into(item, address.name)
    else:
        for address in addresses:
            collector.add(listed(address.path), address.name)

    for inner_name, items in collector.items.items():
        found, remarks = grouped(collector.without_links(items), inner_name, inspector)
        saves += found
        collector.remarks += remarks
    return saves, collector.remarks


def _is_list_of_checkpoints(source: Source) -> bool:
    """Return whether it lists mappings. Taken as one checkpoint, they would always pass."""
    if not isinstance(source, list | tuple) or not source:
        return False
    return all(isinstance(item, Mapping) for item in source)


class _Collector:
    """Collects the files and the checkpoints' folders, at any depth."""

    def __init__(self) -> None:
        # By the `:NAME` of the address that led to them, which is mostly empty.
        self.items: defaultdict[str, list[Item]] = defaultdict(list)
        self.remarks: list[Remark] = []

    def add(self, item: Item, inner_name: str) -> None:
        """Keep `item`, look into it, or pass it over."""
        if item.name.place and UNFINISHED.search(item.title):
            reason = "its name says that it is still being written, or was never finished."
            self.remarks.append(Message("warning", f"{item.path}: {reason}"))
            self._skip(item, reason)
        elif item.is_folder and not is_one_checkpoint(item):
            self.look_into(item, inner_name)
        elif item.is_folder or item.is_record or may_hold_arrays(item.title):
            self.items[inner_name].append(item)
        else:
            self._skip(item, "its name is not that of a checkpoint.")

    def look_into(self, folder: Item, inner_name: str) -> None:
        """Add what `folder` holds."""
        if folder.error:
            self.remarks.append(Message("warning", f"{folder.path}: {cause(folder.error)}"))
            self._skip(folder, cause(folder.error))
        for child in sorted(folder.children, key=lambda child: natural(child.title)):
            if not child.title.startswith("."):
                self.add(child, inner_name)

    def without_links(self, items: Sequence[Item]) -> list[Item]:
        """Return `items` with one name for each thing: a numbered one, and no link if possible."""
        kept: dict[str, Item] = {}
        for item in sorted(items, key=lambda item: (not item.name.place, _is_linked(item))):
            first = kept.setdefault(os.path.realpath(item.path), item)
            if first.path != item.path:
                self._skip(item, f"it is another name for {first.path}.")
        present = []
        for item in kept.values():
            if item.name.label and not os.path.exists(item.path):
                self._skip(item, "it is a link to something that has been deleted.")
            else:
                present.append(item)
        return present

    def _skip(self, item: Item, reason: str) -> None:
        self.remarks.append(Skipped(item.path, None, reason))


def _is_linked(item: Item) -> bool:
    """Return whether it is a link, or lies directly in a folder that is one."""
    return os.path.islink(item.path) or os.path.islink(os.path.dirname(item.path))
