"""The options that may differ from one array to the next."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.model.damping import Damping
from kfac_cli.options.damping import damping_from


class Settings(NamedTuple):
    """How one array or layer is judged. None means not set."""

    damping: Damping | None = None
    damping_mode: DampingMode | None = None
    max_condition: float | None = None
    precision: str | None = None
    ignore: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        """Return the settings among `options`, which maps keywords to checked values."""
        return cls(
            damping=damping_from(options.get("damping"), options.get("relative_damping")),
            damping_mode=options.get("damping_mode"),
            max_condition=options.get("max_condition"),
            precision=options.get("precision"),
            ignore=options.get("ignore", ()),
        )

    @property
    def mode(self) -> DampingMode:
        """The damping mode, which is `factor` unless another is set."""
        return self.damping_mode or DampingMode.FACTOR

    def under(self, stronger: "Settings") -> "Settings":
        """Return these settings, overridden by what `stronger` sets. Ignored rules add up."""
        changes = {name: value for name, value in stronger._asdict().items() if value is not None}
        changes["ignore"] = (*self.ignore, *stronger.ignore)
        return self._replace(**changes)
