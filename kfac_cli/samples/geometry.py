"""The geometry of a convolution over one to three spatial axes."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kfac_cli.choices import PaddingMode, choose
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.spelling import option
from kfac_cli.text import dims

Sizes = tuple[int, ...]
SizesLike = int | str | Iterable[int]
SAME, VALID = "same", "valid"


def _parts(value: SizesLike) -> list[object]:
    if isinstance(value, str):
        words = value.lower().replace(",", "x").split("x")
        return [int(word) if word.strip().isdecimal() else word for word in words]
    return list(value) if isinstance(value, Iterable) else [value]


def sizes(name: str, value: SizesLike, least: int, axes: int) -> Sizes:
    """A number for each of `axes`, from `3`, `"3x2"` or `(3, 2)`."""
    parts = _parts(value)
    whole = [int(p) for p in parts if isinstance(p, numbers.Integral) and least <= int(p) < 2**31]
    if len(whole) != len(parts) or len(parts) not in (1, axes):
        wanted = ("a whole number", "one or two whole numbers", "one or three whole numbers")
        raise InvalidParameterError(
            f"{option(name)} must be {wanted[axes - 1]} of at least {least}, such as "
            f"{' or '.join(dict.fromkeys(['3', dims((3, 2, 2)[:axes])]))}, not {value!r}."
        )
    return tuple(whole * axes)[:axes]


class Convolution(NamedTuple):
    """A geometry as the user gave it, before the number of axes is settled."""

    kernel: SizesLike | None = None
    stride: SizesLike = 1
    padding: SizesLike = 0
    dilation: SizesLike = 1
    spatial_dims: int | None = None
    padding_mode: str = PaddingMode.ZEROS
    transposed: bool = False
    output_padding: SizesLike = 0

    @property
    def spelt_axes(self) -> int:
        """The most numbers that any of its options has."""
        return max(len(_parts(x)) for x in (*self[:4], self.output_padding) if x is not None)

    def over(self, axes: int) -> "Geometry":
        if axes not in (1, 2, 3):
            raise InvalidParameterError(f"{option('spatial_dims')} must be 1, 2 or 3, not {axes}.")
        word = self.padding.lower() if isinstance(self.padding, str) else None
        same = word == SAME
        geometry = Geometry(
            None if self.kernel is None else sizes("kernel", self.kernel, 1, axes),
            sizes("stride", self.stride, 1, axes),
            None if same else sizes("padding", 0 if word == VALID else self.padding, 0, axes),
            sizes("dilation", self.dilation, 1, axes),
            choose(PaddingMode, "padding_mode", self.padding_mode),
            bool(self.transposed),
            sizes("output_padding", self.output_padding, 0, axes),
        )
        for wrong, why in (
            (
                same and (self.transposed or max(geometry.stride) > 1),
                f"{option('padding', SAME)} is for a plain convolution of stride 1. Elsewhere "
                "frameworks differ on what it means, so give the padding in numbers.",
            ),
            (
                self.transposed and geometry.padding_mode is not PaddingMode.ZEROS,
                f"a transposed convolution has no {option('padding_mode')} but zeros.",
            ),
            (
                any(geometry.output_padding) and not self.transposed,
                f"{option('output_padding')} needs {option('transposed', True)}.",
            ),
        ):
            if wrong:
                raise InvalidParameterError(why)
        return geometry


class Piece(NamedTuple):
    """Along one axis: where a stretch of the input goes in the padded input."""

    target: slice
    source: slice  # of length 1 if it is repeated
    step: int = 1  # -1 if it is mirrored


class Geometry(NamedTuple):
    """Sizes have a number for each spatial axis. With no kernel, the input is ready patches.

    A transposed convolution is a plain one of stride 1, with its kernel reversed, over the input
    with stride - 1 zeros put between its entries.
    """

    kernel: Sizes | None
    stride: Sizes
    padding: Sizes | None  # None for `same`
    dilation: Sizes
    padding_mode: PaddingMode
    transposed: bool
    output_padding: Sizes

    @property
    def axes(self) -> int:
        return len(self.stride)

    @property
    def window(self) -> Sizes:
        return self.kernel or (1,) * self.axes

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def parameters(self) -> dict[str, Any]:
        """The options by name. The rarer ones are there only if they are in use."""
        given = {"kernel": self.kernel, "stride": self.stride, "padding": self.padding or SAME}
        rarer = {
            "spatial_dims": self.axes != 2 and self.axes,
            "padding_mode": self.padding_mode is not PaddingMode.ZEROS and self.padding_mode,
            "transposed": self.transposed,
            "output_padding": self.transposed and self.output_padding,
        }
        return given | {"dilation": self.dilation} | {k: v for k, v in rarer.items() if v}

    def __str__(self) -> str:
        return ", ".join(
            key.replace("_", " ") + ("" if x is True else f" {dims(x) if type(x) is tuple else x}")
            for key, x in self.parameters.items()
            if key != "spatial_dims"
        )

    def reach(self, axis: int) -> int:
        """How many positions of the padded input one window spans."""
        return self.dilation[axis] * (self.window[axis] - 1) + 1

    def step(self, axis: int) -> int:
        """How far apart its windows are."""
        return 1 if self.transposed else self.stride[axis]

    def margins(self, axis: int) -> tuple[int, int]:
        """The padding before and after. A transposed convolution's may be negative."""
        full = self.reach(axis) - 1
        if self.padding is None:
            return full // 2, full - full // 2
        before = full - self.padding[axis] if self.transposed else self.padding[axis]
        return before, before + self.output_padding[axis]

    def outputs(self, length: int, axis: int) -> int:
        spread = (length - 1) * self.stride[axis] + 1 if self.transposed else length
        return (spread + sum(self.margins(axis)) - self.reach(axis)) // self.step(axis) + 1

    def output_size(self, image: Sizes) -> Sizes:
        return tuple(self.outputs(length, axis) for axis, length in enumerate(image))

    def require_room(self, image: Sizes, label: str) -> None:
        """A margin is mirrored or wrapped only once, as in PyTorch."""
        spare = {PaddingMode.REFLECT: 1, PaddingMode.CIRCULAR: 0}.get(self.padding_mode)
        if spare is not None and any(
            max(self.margins(axis)) > length - spare for axis, length in enumerate(image)
        ):
            raise DimensionMismatchError(
                f"the {dims(image)} inputs of {label} are too small for {self}."
            )

    def pieces(self, axis: int, length: int, outputs: slice) -> tuple[int, list[Piece]]:
        """The length of padded input that `outputs` see, and all of it that is not zeros."""
        first = outputs.start * self.step(axis) - self.margins(axis)[0]
        span = (outputs.stop - 1 - outputs.start) * self.step(axis) + self.reach(axis)
        gap, last, found = self.stride[axis] if self.transposed else 1, first + span, []
        low, high = max(0, -(-first // gap)), min(length, -(-last // gap))
        if low < high:
            target = slice(low * gap - first, (high - 1) * gap - first + 1, gap)
            found.append(Piece(target, slice(low, high)))
        for low, high, edge in ((first, min(last, 0), 0), (max(first, length), last, length - 1)):
            if low < high and self.padding_mode is not PaddingMode.ZEROS:
                source, step = {
                    PaddingMode.REFLECT: (slice(2 * edge - high + 1, 2 * edge - low + 1), -1),
                    PaddingMode.REPLICATE: (slice(edge, edge + 1), 1),
                    PaddingMode.CIRCULAR: (slice(low % length, low % length + high - low), 1),
                }[self.padding_mode]
                found.append(Piece(slice(low - first, high - first), source, step))
        return span, found

    def fitting_options(self, image: Sizes, outputs: Sizes) -> str | None:
        """The options nearest to these that turn `image` into `outputs`."""
        if self._replace(padding=None, transposed=False).output_size(image) == outputs and any(
            self.reach(axis) % 2 == 0 for axis in range(self.axes)
        ):
            return option("padding", SAME)
        keys = ("stride", "padding", "output_padding")[: 2 + self.transposed]

        def fits(axis: int) -> Iterator[Sizes]:
            for stride in range(1, min(max(image[axis], outputs[axis]), 64) + 1):
                extras = range(stride) if self.transposed else [0]
                for choice in itertools.product([stride], range(min(self.reach(axis), 64)), extras):
                    changes: dict[str, Any] = {
                        key: (n,) * self.axes for key, n in zip(keys, choice, strict=False)
                    }
                    if self._replace(**changes).outputs(image[axis], axis) == outputs[axis]:
                        yield choice[: len(keys)]

        def oddness(choice: tuple[Sizes, ...]) -> tuple[bool, int, int]:
            given = zip(keys, zip(*choice, strict=True), strict=True)
            changed = sum(getattr(self, key) != value for key, value in given)
            return len(set(choice)) > 1, changed, sum(map(sum, choice))

        few = (itertools.islice(fits(axis), 32) for axis in range(self.axes))
        if (best := min(itertools.product(*few), key=oddness, default=None)) is None:
            return None
        values = (x[0] if len(set(x)) == 1 else dims(x) for x in zip(*best, strict=True))
        return " ".join(map(option, keys, values))

    def column_readings(self, columns: int) -> list[tuple[int, bool]]:
        """Each (in_channels, bias) that ready patches of so many `columns` may have."""
        return [
            ((columns - bias) // self.taps, bias)
            for bias in (False, True)
            if columns > bias and (columns - bias) % self.taps == 0
        ]

    def read_columns(self, columns: int, label: str) -> tuple[int | None, bool | None]:
        """(in_channels, bias) of ready patches, or None for both where they cannot be told."""
        if self.kernel is None:
            return None, None
        if not (readings := self.column_readings(columns)):
            raise DimensionMismatchError(
                f"{label} has {columns} columns, which does not fit a {dims(self.kernel)} kernel: "
                f"that needs {self.taps} x in_channels, plus one for a bias. Check "
                f"{option('kernel')}."
            )
        return readings[0] if len(readings) == 1 else (None, None)
