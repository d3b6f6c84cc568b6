"""The geometry of a convolution over one to three spatial axes."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from kfac_cli.choices import PaddingMode, choose
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.spelling import option
from kfac_cli.text import dims

Sizes = tuple[int, ...]
SizesLike = int | str | Iterable[int]

# The paddings that have a name: enough to keep the input's size, and none.
SAME = "same"
VALID = "valid"
# Sizes stay within 32 bits, so that the product of two fits NumPy's indices.
SIZE_LIMIT = 2**31
# What a size option takes, and an example, by the number of spatial axes.
SIZE_FORMS = {
    1: ("a whole number", "3"),
    2: ("one or two whole numbers", "3 or 3x2"),
    3: ("one or three whole numbers", "3 or 3x2x2"),
}


class Columns(NamedTuple):
    """What the columns of a layer's input stand for. None means that it cannot be told."""

    in_channels: int | None
    has_bias: bool | None  # whether the last column is the 1 that a bias multiplies


class Geometry(NamedTuple):
    """A convolution's options, each with a number for each spatial axis.

    With no kernel, the input is taken to be patches already. A tap is one place in the kernel.

    A transposed convolution is treated as a plain one of stride 1, with its kernel reversed, over
    the input with stride - 1 zeros put between its entries.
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
        """Return the number of spatial axes."""
        return len(self.stride)

    @property
    def window(self) -> Sizes:
        """Return the kernel's size, which is all ones where there is no kernel."""
        return self.kernel or (1,) * self.axes

    @property
    def taps(self) -> int:
        """Return the number of places in the kernel: 9 for 3x3."""
        return math.prod(self.window)

    @property
    def parameters(self) -> dict[str, Any]:
        """Return the options by name, for a report. The rarer ones are there only if in use."""
        parameters: dict[str, Any] = {
            "kernel": self.kernel,
            "stride": self.stride,
            "padding": self.padding or SAME,
            "dilation": self.dilation,
        }
        if self.axes != 2:
            parameters["spatial_dims"] = self.axes
        if self.padding_mode is not PaddingMode.ZEROS:
            parameters["padding_mode"] = self.padding_mode
        if self.transposed:
            parameters["transposed"] = True
            parameters["output_padding"] = self.output_padding
        return parameters

    def __str__(self) -> str:
        """Return the options in words, such as `kernel 3x3, stride 1x1, padding same`."""
        phrases = []
        for name, value in self.parameters.items():
            if name == "spatial_dims":
                continue  # the sizes show it
            words = name.replace("_", " ")
            if value is True:
                phrases.append(words)
            elif isinstance(value, tuple):
                phrases.append(f"{words} {dims(value)}")
            else:
                phrases.append(f"{words} {value}")
        return ", ".join(phrases)

    def reach(self, axis: int) -> int:
        """Return how many positions of the padded input one window spans along `axis`."""
        return self.dilation[axis] * (self.window[axis] - 1) + 1

    def step(self, axis: int) -> int:
        """Return how far apart two neighbouring windows are in the padded input."""
        return 1 if self.transposed else self.stride[axis]

    def spacing(self, axis: int) -> int:
        """Return how far apart two neighbouring input entries are in the padded input."""
        return self.stride[axis] if self.transposed else 1

    def margins(self, axis: int) -> tuple[int, int]:
        """Return the padding before and after. A transposed convolution's may be negative."""
        full = self.reach(axis) - 1
        if self.padding is None:
            return full // 2, full - full // 2
        before = full - self.padding[axis] if self.transposed else self.padding[axis]
        return before, before + self.output_padding[axis]

    def outputs(self, length: int, axis: int) -> int:
        """Return the output's length along `axis`, for an input of `length`. It may be below 1."""
        padded = (length - 1) * self.spacing(axis) + 1 + sum(self.margins(axis))
        return (padded - self.reach(axis)) // self.step(axis) + 1

    def output_size(self, image: Sizes) -> Sizes:
        """Return the output's spatial shape, for an input of spatial shape `image`."""
        return tuple(self.outputs(length, axis) for axis, length in enumerate(image))

    def require_room(self, image: Sizes, label: str) -> None:
        """Raise if a margin would mirror or wrap the image more than once, as PyTorch does."""
        if self.padding_mode not in (PaddingMode.REFLECT, PaddingMode.CIRCULAR):
            return
        for axis, length in enumerate(image):
            # A reflection does not repeat the edge itself.
            room = length - 1 if self.padding_mode is PaddingMode.REFLECT else length
            if max(self.margins(axis)) > room:
                raise DimensionMismatchError(
                    f"the {dims(image)} inputs of {label} are too small for {self}."
                )

    def column_readings(self, columns: int) -> list[Columns]:
        """Return each way to write `columns` as taps * in_channels, plus 1 if there is a bias."""
        readings = []
        for has_bias in (False, True):
            weights = columns - 1 if has_bias else columns
            if weights > 0 and weights % self.taps == 0:
                readings.append(Columns(weights // self.taps, has_bias))
        return readings

    def read_columns(self, columns: int, label: str) -> Columns:
        """Return the channels and the bias that patches with so many `columns` have.

        A 3x3 kernel and 28 columns give 3 channels and a bias. Both are None if there is no kernel,
        or if two readings fit, as with 1x1. If none fits, raise an error that names `label`.
        """
        if self.kernel is None:
            return Columns(None, None)
        readings = self.column_readings(columns)
        if not readings:
            raise DimensionMismatchError(
                f"{label} has {columns} columns, which does not fit a {dims(self.kernel)} kernel: "
                f"that needs {self.taps} x in_channels, plus one for a bias. Check "
                f"{option('kernel')}."
            )
        return readings[0] if len(readings) == 1 else Columns(None, None)


class Convolution(NamedTuple):
    """A geometry as the user gave it, before the number of spatial axes is settled."""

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
        """Return the most numbers that any size is written with: 2 for a kernel of `3x3`."""
        given = self.kernel, self.stride, self.padding, self.dilation, self.output_padding
        return max(len(_split_sizes(value)) for value in given if value is not None)

    def over(self, axes: int) -> Geometry:
        """Return the geometry over so many spatial axes. Raise if an option is not valid."""
        if axes not in (1, 2, 3):
            raise InvalidParameterError(f"{option('spatial_dims')} must be 1, 2 or 3, not {axes}.")
        geometry = Geometry(
            kernel=None if self.kernel is None else _parse_sizes("kernel", self.kernel, 1, axes),
            stride=_parse_sizes("stride", self.stride, 1, axes),
            padding=_parse_padding(self.padding, axes),
            dilation=_parse_sizes("dilation", self.dilation, 1, axes),
            padding_mode=choose(PaddingMode, "padding_mode", self.padding_mode),
            transposed=bool(self.transposed),
            output_padding=_parse_sizes("output_padding", self.output_padding, 0, axes),
        )
        _require_consistent(geometry)
        return geometry


def _require_consistent(geometry: Geometry) -> None:
    """Raise if two options of `geometry` do not go together."""
    if geometry.padding is None and (geometry.transposed or max(geometry.stride) > 1):
        raise InvalidParameterError(
            f"{option('padding', SAME)} is for a plain convolution of stride 1. Elsewhere "
            "frameworks differ on what it means, so give the padding in numbers."
        )
    if geometry.transposed and geometry.padding_mode is not PaddingMode.ZEROS:
        raise InvalidParameterError(
            f"a transposed convolution has no {option('padding_mode')} but zeros."
        )
    if any(geometry.output_padding) and not geometry.transposed:
        raise InvalidParameterError(
            f"{option('output_padding')} needs {option('transposed', True)}."
        )


def _parse_padding(padding: SizesLike, axes: int) -> Sizes | None:
    """Return the padding for each axis, or None for `same`."""
    word = padding.lower() if isinstance(padding, str) else None
    if word == SAME:
        return None
    if word == VALID:
        return (0,) * axes
    return _parse_sizes("padding", padding, 0, axes)


def _parse_sizes(name: str, value: SizesLike, least: int, axes: int) -> Sizes:
    """Return the option `name` as a number for each axis, from `3`, `"3x2"` or `(3, 2)`."""
    items = _split_sizes(value)
    sizes = []
    for item in items:
        if isinstance(item, numbers.Integral) and least <= int(item) < SIZE_LIMIT:
            sizes.append(int(item))
    if len(sizes) != len(items) or len(items) not in (1, axes):
        wanted, example = SIZE_FORMS[axes]
        raise InvalidParameterError(
            f"{option(name)} must be {wanted} of at least {least}, such as {example}, "
            f"not {value!r}."
        )
    if len(sizes) == 1:
        return (sizes[0],) * axes
    return tuple(sizes)


def _split_sizes(value: SizesLike) -> list[object]:
    """Return the items of a size as it was given. A word that is no number stays a word."""
    if isinstance(value, str):
        words = value.lower().replace(",", "x").split("x")
        return [int(word) if word.strip().isdecimal() else word for word in words]
    return list(value) if isinstance(value, Iterable) else [value]
