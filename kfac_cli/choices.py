"""The options that take one of a few words, shared by the command line and the Python API."""

from enum import StrEnum
from typing import TypeVar

from kfac_cli.errors import InvalidParameterError
from kfac_cli.spelling import option


class DampingMode(StrEnum):
    """How a damping L enters the layer G (x) A.

    `factor` adds L to each factor. `pi` splits sqrt(L) between them by their mean diagonals.
    `exact` adds L to the product.
    """

    FACTOR = "factor"
    PI = "pi"
    EXACT = "exact"


class Curvature(StrEnum):
    """A layer's eigenvalues: those of G (x) A, or EK-FAC's corrected ones."""

    KFAC = "kfac"
    EKFAC = "ekfac"


class GroupLayout(StrEnum):
    """How the groups of a grouped convolution's statistic are laid out in one matrix.

    `dense` is block-diagonal [out, in], `weight` is [out, in / groups], and `in-out` is [in, out].
    """

    DENSE = "dense"
    WEIGHT = "weight"
    IN_OUT = "in-out"


class Normalize(StrEnum):
    """What the sums behind the factors are divided by, for N examples at T locations each.

    `samples` divides both by N T. `examples` divides A's by N T and G's by N. `none` leaves sums.
    """

    SAMPLES = "samples"
    EXAMPLES = "examples"
    NONE = "none"


class Approximation(StrEnum):
    """How K-FAC treats a weight that is shared between locations.

    `expand` takes each location as a sample. `reduce` pools an example's locations into one.
    """

    EXPAND = "expand"
    REDUCE = "reduce"


class PaddingMode(StrEnum):
    """What a convolution pads its input with, by PyTorch's names."""

    ZEROS = "zeros"
    REFLECT = "reflect"
    REPLICATE = "replicate"
    CIRCULAR = "circular"


class FloatType(StrEnum):
    """A type that data may have been rounded to."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz"


class ResultType(StrEnum):
    """A type that a result may be written in."""

    FLOAT32 = "float32"
    FLOAT64 = "float64"


class Format(StrEnum):
    """A form in which a report is printed."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    JUNIT = "junit"
    GITHUB = "github"


Choice = TypeVar("Choice", bound=StrEnum)


def choose(kind: type[Choice], name: str, value: object) -> Choice:
    """Return the member of `kind` that `value` spells, for the option `name`.

    Raise InvalidParameterError, with a list of the members, if there is none.
    """
    for member in kind:
        if member == value:
            return member
    raise InvalidParameterError(f"{option(name)} must be one of {', '.join(kind)}, not {value!r}.")
