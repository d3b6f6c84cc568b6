"""Phrases that several rules of `history` share."""

from kfac_cli.commands.history.changes import BASE_RATES
from kfac_cli.commands.history.tracks import Point

SETTINGS = {"lr": "learning rate", "precondition_frequency": "refresh period"}


def changed_settings(old: Point, new: Point) -> list[str]:
    """Return a sentence on each recorded setting that differs. They are evidence, and no fault."""
    sentences = []
    for key, after in new.layer.settings.items():
        before = old.layer.settings.get(key, after)
        if key not in BASE_RATES and f"{before:.3g}" != f"{after:.3g}":
            name = SETTINGS.get(key, key.replace("_", " "))
            verb = "rose" if after > before else "fell"
            sentences.append(f"Its {name} {verb} from {before:.3g} to {after:.3g}.")
    return sentences


def times(factor: float) -> str:
    """Return a ratio such as `2.5x` or `340x`."""
    return f"{factor:.0f}x" if 10 <= factor < 1e4 else f"{factor:.2g}x"
