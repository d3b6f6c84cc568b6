"""An opened source: its arrays under the names that kfac shows."""

import os
import re
from dataclasses import dataclass, field

from kfac_cli.arrays import Member
from kfac_cli.errors import SourceError
from kfac_cli.io.address import STDIN, Address, resolve, seekable_path
from kfac_cli.io.contents import Attributes, Contents, NotNumbers, Unreadable, reading
from kfac_cli.io.folder import read_folder, stem
from kfac_cli.io.formats import read_file
from kfac_cli.io.layouts import Entry, Layout, apply_layouts
from kfac_cli.text import count, dims, join, natural, nearest, some

# One file of a kronfluence or bergson folder.
LAYOUT_PART = re.compile(r"/(activation|gradient)_(covariance|sharded/shard_\d+)\.safetensors$")


@dataclass
class Source:
    address: Address
    entries: list[Entry] = field(default_factory=list)  # in natural order
    layouts: list[Layout] = field(default_factory=list)
    attributes: dict[str, Attributes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lone: bool = False  # a file that is one nameless array
    named: bool = False  # the address names one array

    @property
    def text(self) -> str:
        return self.address.text

    @property
    def subjects(self) -> list[Entry]:
        """The numeric arrays; of a library's layout, the factors."""
        return [e for e in self.entries if not e.beside and not isinstance(e.array, NotNumbers)]

    def relative(self, name: str) -> str:
        """`name` as seen from the group that the address names."""
        if self.named and self.address.name:
            return name.rpartition("/")[2]
        return name.removeprefix(f"{self.address.name}/") if self.address.name else name

    def single(self) -> Entry:
        """The one array that this source must hold."""
        subjects = self.subjects
        if len(subjects) != 1:
            raise SourceError(
                f"{self.text} holds {self.listing()}, but one array is needed. "
                f"Name it as {self.address.path}:NAME."
            )
        if isinstance(subjects[0].array, Unreadable):
            raise subjects[0].array.error()
        return subjects[0]

    def listing(self) -> str:
        entries = self.subjects or self.entries
        names = (
            e.name if isinstance(e.array, Unreadable) else f"{e.name} ({dims(e.array.shape)})"
            for e in entries
        )
        return f"{count(len(entries), 'array')}: {some(names, 12)}" if entries else "no arrays"


def open_source(text: str, raw: bool = False) -> Source:
    """Open an address that must be one file or folder."""
    addresses = resolve(text)
    if len(addresses) > 1:
        raise SourceError(
            f"{text} matches {len(addresses)} files ({some(a.path for a in addresses)}), "
            "but one source is needed here."
        )
    return open_address(addresses[0], raw)


def open_address(address: Address, raw: bool = False) -> Source:
    source, path = Source(address), seekable_path(address)
    shown = "standard input" if address.path == STDIN else address.path
    with reading(shown):
        if os.path.isdir(path):
            _list_folder(source, path, raw)
        else:
            contents = read_file(path)
            source.lone = list(contents.arrays) == [""]
            nameless = source.lone or contents.appended
            title = "stdin" if address.path == STDIN else stem(os.path.basename(address.path))
            _add_file(source, shown, title if nameless else "", contents, raw)
            if not raw and LAYOUT_PART.search(os.path.abspath(path)):
                source.notes.append(
                    f"{shown} holds undivided sums. Give its dump's folder to get the factors."
                )
    source.entries.sort(key=lambda entry: natural(entry.name))
    if address.name:
        _narrow(source)
    source.named = source.named or source.lone
    if source.named and isinstance(array := source.entries[0].array, Unreadable):
        raise array.error()
    return source


def _add_file(source: Source, path: str, prefix: str, contents: Contents, raw: bool) -> None:
    for name, array in contents.arrays.items():
        array.label = f"{path}:{name}" if name else path
    entries, layouts = apply_layouts(contents, path, raw)
    source.entries += [
        e._replace(name=join(prefix, e.name), stored=join(prefix, e.stored)) for e in entries
    ]
    source.layouts += layouts
    source.attributes |= {join(prefix, name): get for name, get in contents.attributes.items()}


def _list_folder(source: Source, folder: str, raw: bool) -> None:
    files, others = read_folder(folder)
    for name, relative, contents in files:
        _add_file(source, os.path.join(folder, relative), name, contents, raw)
    whole = Contents(files={name: os.path.splitext(relative)[1] for name, relative, _ in files})
    for entry in source.entries:
        whole.add(entry.name, entry.array)
    # Files' own layouts were applied above, and their entries keep what that found.
    known = dict(zip(whole.arrays, source.entries, strict=True))
    entries, layouts = apply_layouts(whole, folder.rstrip("/"), raw)
    source.entries = [
        entry
        if entry.layout or (entry.beside and not known[entry.name].layout)
        else known[entry.name]._replace(name=entry.name)
        for entry in entries
    ]
    source.layouts += layouts
    if others and not layouts:
        source.notes.append(
            f"{folder}: passed over {count(len(others), 'file')} that kfac does not read: "
            f"{some(others, 3)}."
        )


def _narrow(source: Source) -> None:
    """Keep the array or the group that the address names."""
    wanted, entries = source.address.name, source.entries

    def within(name: str) -> bool:
        return name == wanted or name.startswith(f"{wanted}/")

    inside = [e for e in entries if within(e.name)]
    # A layout's factors may also be reached through a group that they are stored in.
    inside = [e for e in inside if not e.beside] or [
        e for e in entries if within(e.name) or (e.layout and within(e.stored))
    ]
    if not inside:
        inside = [_inside_array(source)]
    if not any(entry.layout for entry in inside):
        source.layouts = []
        # What is stored beside factors becomes the subject by being named.
        inside = [entry._replace(beside=False) for entry in inside]
    source.entries, source.notes = inside, []
    source.named = len(inside) == 1 and wanted in (inside[0].name, inside[0].stored)
    source.attributes = {name: get for name, get in source.attributes.items() if within(name)}


def _inside_array(source: Source) -> Entry:
    """`STACK/3` is a matrix of a stack. Any other name is missing."""
    wanted = source.address.name
    parent, _, index = wanted.rpartition("/")
    for entry in source.entries:
        array = entry.array
        if isinstance(array, Unreadable) and wanted.startswith(f"{entry.name}/"):
            raise array.error()
        member = entry.name == parent and array.ndim == 3 and index.isdecimal()
        if member and int(index) < array.shape[0]:
            return entry._replace(name=wanted, array=Member(array, int(index)))
    names = {name for e in source.entries[:10_000] for name in (e.name, e.name.rpartition("/")[0])}
    hint = nearest(wanted, sorted(names - {""})) or f" It holds {source.listing()}."
    raise SourceError(f"{source.address.path} has no array or group named {wanted}.{hint}")
