"""Libraries' layouts: which stored arrays are factors, and how to name and scale them.

A layout is a module with `find(contents)`, which yields a `Match` for each place where it
recognises its library's structure. List it in `_matches`.
"""

from kfac_cli.io.contents import Contents
from kfac_cli.io.layouts.match import Entry, Layout, Match
from kfac_cli.text import join

__all__ = ["Entry", "Layout", "apply_layouts"]


def apply_layouts(contents: Contents, path: str, raw: bool) -> tuple[list[Entry], list[Layout]]:
    """The arrays of the file or folder at `path`, with any layout's factors in their stead."""
    matches = [] if raw else _matches(contents)
    entries = []
    for match in matches:
        # Two optimisers in one checkpoint, or runs in one folder, are told apart by their paths.
        prefix = match.root if contents.files or len(matches) > 1 else ""
        for name, (array, stored) in match.factors.items():
            array.label = f"{path}:{join(prefix, name)}"
            entries.append(Entry(join(prefix, name), array, match.layout, stored=stored))
    used = {name for match in matches for name in match.used}
    taken = {entry.name for entry in entries}
    roots = tuple(f"{m.root}/" if contents.files and m.root else "" for m in matches)
    entries += [
        Entry(f"{name}~stored" if name in taken else name, array, beside=name.startswith(roots))
        for name, array in contents.arrays.items()
        if name not in used
    ]
    return entries, [match.layout for match in matches]


def _matches(contents: Contents) -> list[Match]:
    if contents.files:
        from kfac_cli.io.layouts import bergson, kronfluence

        finders = [kronfluence.find, bergson.find]
    elif contents.values:
        from kfac_cli.io.layouts import curvlinops, kfac_pytorch, laplace, shampoo, soap

        finders = [kfac_pytorch.find, curvlinops.find, laplace.find, shampoo.find, soap.find]
    else:
        finders = []
    return [match for find in finders for match in find(contents)]
