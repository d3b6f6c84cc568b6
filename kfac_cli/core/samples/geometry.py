"""The geometry of a 2-D convolution."""

import itertools
import numbers
from collections.abc import Iterable
from typing import NamedTuple

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.spelling import option
from kfac_cli.text import dims

Pair = tuple[int, int]
PairLike = int | str | Iterable[int]


def pair(name: str, value: PairLike, least: int) -> Pair:
    """(height, width) from `3`, `"3x2"` or `(3, 2)`."""
    parts: list[object]
    if isinstance(value, str):
        words = value.lower().replace(",", "x").split("x")
        parts = [int(word) if word.strip().isdecimal() else word for word in words]
    else:
        parts = list(value) if isinstance(value, Iterable) else [value]
    whole = [int(p) for p in parts if isinstance(p, numbers.Integral) and least <= int(p) < 2**31]
    if len(whole) != len(parts) or len(parts) not in (1, 2):
        raise InvalidParameterError(
            f"{option(name)} must be one or two whole numbers of at least {least}, "
            f"such as 3 or 3x2, not {value!r}."
        )
    return whole[0], whole[-1]


class Geometry(NamedTuple):
    """Each field is (height, width). Without a kernel, the input is taken as ready patches."""

    kernel: Pair | None = None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    @classmethod
    def parse(
        cls,
        kernel: PairLike | None,
        stride: PairLike = 1,
        padding: PairLike = 0,
        dilation: PairLike = 1,
    ) -> "Geometry":
        return cls(
            None if kernel is None else pair("kernel", kernel, 1),
            pair("stride", stride, 1),
            pair("padding", padding, 0),
            pair("dilation", dilation, 1),
        )

    @property
    def window(self) -> Pair:
        return self.kernel or (1, 1)

    @property
    def taps(self) -> int:
        return self.window[0] * self.window[1]

    def reach(self, axis: int) -> int:
        """How many input positions one window spans."""
        return self.dilation[axis] * (self.window[axis] - 1) + 1

    def output_size(self, image: Pair) -> Pair:
        height, width = (
            self._outputs(image[axis], axis, self.stride[axis], self.padding[axis])
            for axis in (0, 1)
        )
        return height, width

    def fitting_options(self, image: Pair, outputs: Pair) -> str | None:
        """The stride and padding nearest to these that turn `image` into `outputs`."""
        fits = [
            [
                (stride, padding)
                for stride in range(1, min(image[axis], 64) + 1)
                for padding in range(min(self.reach(axis), 64))
                if self._outputs(image[axis], axis, stride, padding) == outputs[axis]
            ]
            for axis in (0, 1)
        ]

        def oddness(choice: tuple[Pair, ...]) -> tuple[bool, int, int]:
            strides, paddings = zip(*choice, strict=True)
            changed = (strides != self.stride) + (paddings != self.padding)
            return choice[0] != choice[1], changed, sum(strides) + sum(paddings)

        best = min(itertools.product(fits[0][:64], fits[1][:64]), key=oddness, default=None)
        if best is None:
            return None
        stride, padding = (p[0] if p[0] == p[1] else dims(p) for p in zip(*best, strict=True))
        return f"{option('stride', stride)} {option('padding', padding)}"

    def read_columns(self, columns: int, label: str) -> tuple[int | None, bool | None]:
        """(in_channels, bias) of ready patches, or None for both where they cannot be told."""
        if self.kernel is None:
            return None, None
        readings = [
            ((columns - bias) // self.taps, bias)
            for bias in (False, True)
            if columns > bias and (columns - bias) % self.taps == 0
        ]
        if not readings:
            raise DimensionMismatchError(
                f"{label} has {columns} columns, which does not fit a {dims(self.kernel)} kernel: "
                f"that needs {self.taps} x in_channels, plus one for a bias. Check "
                f"{option('kernel')}."
            )
        return readings[0] if len(readings) == 1 else (None, None)

    def _outputs(self, length: int, axis: int, stride: int, padding: int) -> int:
        return (length + 2 * padding - self.reach(axis)) // stride + 1
