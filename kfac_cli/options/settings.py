"""What `check` needs to know about one array or layer."""

from typing import Any, NamedTuple

from kfac_cli.choices import DampingMode


class Settings(NamedTuple):
    """None means not set."""

    damping: float | None = None  # it may be a Relative
    damping_mode: DampingMode | None = None
    max_condition: float | None = None
    precision: str | None = None
    ignore: tuple[str, ...] = ()

    @property
    def mode(self) -> DampingMode:
        return self.damping_mode or DampingMode.FACTOR

    def under(self, stronger: "Settings") -> "Settings":
        """These settings, overridden by what `stronger` sets. Ignored rules add up."""
        given: list[Any] = [
            mine if x is None else x for mine, x in zip(self[:-1], stronger, strict=False)
        ]
        given.append((*self.ignore, *stronger.ignore))
        return Settings(*given)
