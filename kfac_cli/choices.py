"""The options that take one of a few words, shared by the command line and the Python API."""

from enum import StrEnum
from typing import TypeVar

from kfac_cli.errors import InvalidParameterError
from kfac_cli.spelling import option


class DampingMode(StrEnum):
    FACTOR = "factor"
    PI = "pi"
    EXACT = "exact"


class Curvature(StrEnum):
    KFAC = "kfac"
    EKFAC = "ekfac"


class GroupLayout(StrEnum):
    DENSE = "dense"
    WEIGHT = "weight"
    IN_OUT = "in-out"


class Normalize(StrEnum):
    SAMPLES = "samples"
    EXAMPLES = "examples"
    NONE = "none"


class Approximation(StrEnum):
    EXPAND = "expand"
    REDUCE = "reduce"


class PaddingMode(StrEnum):
    ZEROS = "zeros"
    REFLECT = "reflect"
    REPLICATE = "replicate"
    CIRCULAR = "circular"


class FloatType(StrEnum):
    FLOAT64 = "float64"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz"


class ResultType(StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    JUNIT = "junit"
    GITHUB = "github"


Choice = TypeVar("Choice", bound=StrEnum)


def choose(kind: type[Choice], name: str, value: object) -> Choice:
    """The member of `kind` that `value` spells, or an error that lists the members."""
    for member in kind:
        if member == value:
            return member
    raise InvalidParameterError(f"{option(name)} must be one of {', '.join(kind)}, not {value!r}.")
