"""Which files and folders are a run's checkpoints, and the step of each."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kfac_cli.errors import InvalidParameterError, KfacError
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.store import Address
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.sources.formats.address import STDIN, resolve
from kfac_cli.sources.formats.binary.files import reading
from kfac_cli.sources.formats.foreign import ARRAY_EXTENSIONS
from kfac_cli.sources.opening import Source, Sources, spread
from kfac_cli.text import natural, stem

MARKED = [re.compile(rf"{word}s?[-_=. ]*(\d+)", re.I) for word in ("step", "(?:ckpt|checkpoint)")]
# What shows a folder to be one checkpoint, and not a run of them.
OWN = re.compile(
    r"\.metadata|_METADATA|.*\.distcp|optimizer\.(pt|bin)|.*_sharded|(activation|gradient)_\w+\.safetensors"
)
READABLE = re.compile(rf"{ARRAY_EXTENSIONS.pattern}|\.(bin|tar)$|^[^.]*$|\d$", re.I)


class Candidate(NamedTuple):
    source: Source  # an Address, or an object in memory
    text: str
    named: bool  # by the user, so it must be a checkpoint
    step: int = 0
    files: tuple[str, ...] = ()  # the paths that it is made of, its JSON records included
    lacks: tuple[str, ...] = ()  # the kinds of file that its neighbours have and it has not

    def under(self, folder: str) -> "Candidate":
        """Return it with its paths taken from `folder`, for a worker that runs elsewhere."""
        if not isinstance(self.source, Address) or folder == os.getcwd():
            return self
        address = self.source._replace(path=os.path.join(folder, self.source.path))
        files = tuple(os.path.join(folder, path) for path in self.files)
        return self._replace(source=address, files=files)

    @property
    def title(self) -> str:
        return (
            stem(os.path.basename(os.path.abspath(self.source.path)))
            if isinstance(self.source, Address)
            else ""
        )

    @property
    def family(self) -> str:
        """Its name with no numbers, which the checkpoints of one run share."""
        path = self.source.path if isinstance(self.source, Address) else ""
        return re.sub(r"\d+", "#", os.path.basename(os.path.abspath(path)))

    @property
    def looks_like_one(self) -> bool:
        """By its extension, or for a folder by a step in its name."""
        path = self.source.path if isinstance(self.source, Address) else ""
        marked = any(x.search(self.title) for x in MARKED) and os.path.isdir(path)
        return marked or bool(ARRAY_EXTENSIONS.search(path))

    def open(self, opened: Sources) -> Snapshot:
        return (
            opened.at(self.source)
            if isinstance(self.source, Address)
            else opened.one(self.source, self.text.strip("<>"))
        )


def candidates(sources: Sequence[Source]) -> tuple[list[Candidate], list[Remark]]:
    if not sources:
        raise InvalidParameterError("give a run's folder, or its checkpoints.")
    found, remarks, given = list[Candidate](), list[Remark](), [*spread(sources)]
    for i, source in enumerate(given):
        if not isinstance(source, str | os.PathLike):
            found.append(Candidate(source, f"<checkpoint {i}>", True, i))
            continue
        try:
            addresses = resolve(os.fspath(source))
        except KfacError as error:
            if len(given) == 1:
                raise
            remarks += [Message("error", error.text), Skipped(os.fspath(source), None, error.text)]
            continue
        for address in addresses:
            if address.path == STDIN:
                raise InvalidParameterError("a run cannot be piped in. Give its folder.")
            if len(given) == len(addresses) == 1 and (members := [*_members(address)]):
                found += members
            else:
                # A shell's `run/*` brings the logs along.
                found.append(Candidate(address, address.text, not (given[1:] or addresses[1:])))
    kept = []
    for x in {x.text: x for x in found}.values():
        path = x.source.path if isinstance(x.source, Address) else ""
        if x.named or os.path.isdir(path) or READABLE.search(os.path.basename(path)):
            inside = [str(file) for file in Path(path).rglob("*") if file.is_file()] if path else []
            kept.append(x._replace(files=tuple(inside or [path])) if path else x)
        else:
            remarks.append(Skipped(x.text, None, "its name is not that of a checkpoint."))
    return kept, remarks


def _members(address: Address) -> Iterator[Candidate]:
    """What a run's folder holds. One that is itself a checkpoint has no members."""
    if not os.path.isdir(address.path):
        return
    with reading(address.path):
        names = sorted(os.listdir(address.path), key=natural)
    if any(map(OWN.fullmatch, names)) and not any(x.search(name) for x in MARKED for name in names):
        return
    for path in (os.path.join(address.path, name) for name in names if not name.startswith(".")):
        text = f"{path}:{address.name}" if address.name else path
        member = Candidate(Address(text, path, address.name), text, False)
        yield from _members(member.source) if _holds_run(member) else [member]


def _holds_run(member: Candidate) -> bool:
    """Is it a folder that only leads to checkpoints, as `checkpoints/` does?"""
    if (
        member.title.isdecimal()
        or any(x.search(member.title) for x in MARKED)
        or os.path.islink(member.source.path)
    ):
        return False
    inside = (
        path.name
        for depth in ("*", "*/*", "*/*/*")
        for path in Path(member.source.path).glob(depth)
    )
    return any(x.search(stem(name)) for name in inside for x in MARKED)


def step_of(candidate: Candidate, opened: Sources) -> int | None:
    """The one that its name marks, or that the run recorded, or the last number in its name."""
    for marked in MARKED:
        if found := marked.search(candidate.title):
            return int(found[1])
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return int(
            json.loads(Path(candidate.source.path, "trainer_state.json").read_bytes())[
                "global_step"
            ]
        )
    snapshot = candidate.open(opened)
    with suppress(KeyError, ValueError, TypeError):
        return int(snapshot.attributes[""]()["step"]) if snapshot.step is None else snapshot.step
    if snapshot.step is not None:
        return snapshot.step
    if numbers := re.findall(r"\d+", candidate.title):
        return int(numbers[-1])
    counters = [x.schedule.step for x in snapshot.layers if x.schedule.step is not None]
    return max(counters, default=None if isinstance(candidate.source, Address) else candidate.step)
