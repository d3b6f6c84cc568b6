"""A rule's or a hint's docstring, which `kfac explain` prints."""

import importlib
import inspect
import pkgutil
from collections.abc import Container, Iterable
from types import ModuleType
from typing import ClassVar, NamedTuple, TypeVar

from kfac_cli.report.content import Passage

HEADINGS = "Why it matters", "Example", "What to do"


class Explanation(NamedTuple):
    """Each field is plain text, with an empty line between paragraphs."""

    summary: str
    tests: str
    why: str
    example: str
    remedy: str

    @property
    def passages(self) -> list[Passage]:
        """All but the summary, each part under its heading."""
        headings = "What it tests", *HEADINGS
        texts = self.tests, self.why, self.example, self.remedy
        return [Passage(heading, text) for heading, text in zip(headings, texts, strict=True)]


class Explained:
    """Something that a report names, and whose docstring is written for users.

    The docstring is a summary in one line, then what is tested and why its threshold is what it
    is. Three paragraphs follow, which start `Why it matters:`, `Example:` and `What to do:`.
    """

    name: ClassVar[str]
    # Its place among its fellows. A cause comes before what follows from it.
    order: ClassVar[int] = 1000

    @classmethod
    def explanation(cls) -> Explanation:
        """Return the parts of the docstring. One that is not there is empty."""
        summary, *paragraphs = inspect.cleandoc(cls.__doc__ or "").split("\n\n")
        sections: dict[str, list[str]] = {heading: [] for heading in ("", *HEADINGS)}
        current = ""
        for paragraph in paragraphs:
            text = " ".join(paragraph.split())
            heading, _, rest = text.partition(": ")
            if heading in HEADINGS:
                current = heading
                text = rest
            sections[current].append(text)
        return Explanation(summary, *("\n\n".join(texts) for texts in sections.values()))


def explanations(rules: Iterable[Explained], fired: Container[str]) -> dict[str, list[Passage]]:
    """Return by name the summary and the passages of those `rules` whose names are in `fired`."""
    explained = {rule.name: rule.explanation() for rule in rules if rule.name in fired}
    return {name: [Passage("", x.summary), *x.passages] for name, x in explained.items()}


E = TypeVar("E", bound=Explained)


def defined_in(package: ModuleType, kind: type[E]) -> list[E]:
    """Return one of each named subclass of `kind` that a module of `package` defines, in order."""
    found = []
    for listed in pkgutil.iter_modules(package.__path__):
        module = importlib.import_module(f"{package.__name__}.{listed.name}")
        for _, member in inspect.getmembers(module, inspect.isclass):
            is_own = member.__module__ == module.__name__
            if is_own and issubclass(member, kind) and hasattr(member, "name"):
                found.append(member())
    return sorted(found, key=lambda item: (item.order, item.name))
