"""The options that commands share. The modules that load NumPy are imported only on use."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from kfac_cli.choices import Curvature, DampingMode, FloatType, ResultType
from kfac_cli.cli.groups import Group
from kfac_cli.errors import require_range
from kfac_cli.runtime.context import COMMAND_LINE

if TYPE_CHECKING:
    from kfac_cli.output.writer import Output
    from kfac_cli.runtime.workers import Workers
    from kfac_cli.sources.selection import Selection

Sources = Annotated[
    list[str], Argument(metavar="SOURCE...", help="FILE, FILE:NAME, a folder or -.")
]
Raw = Annotated[bool, Option("--raw", help="Take the arrays as stored, with no library's layout.")]
Precision = Annotated[
    FloatType | None,
    Option(
        metavar="TYPE",
        help="The type that the data had before it was widened and saved, such as bfloat16.",
    ),
]
Damping = Annotated[float | None, Option(metavar="L", help="Add L to the eigenvalues.")]
RelativeDamping = Annotated[
    float | None, Option(metavar="R", help="Damp by R times the mean eigenvalue.")
]
Kind = Annotated[
    Curvature | None,
    Option(
        help="A layer's eigenvalues: those of G (x) A, or EK-FAC's corrected ones. "
        "[default: what the dump's library applies]"
    ),
]
ConfigFile = Annotated[
    str | None, Option(metavar="FILE", help="A TOML file with a [tool.kfac] table.")
]
NamesFile = Annotated[
    str | None, Option(metavar="FILE", help="The optimiser's parameters, one name a line.")
]
Mode = Annotated[
    DampingMode | None,
    Option(help="How a layer is damped. [default: the dump's library's, or else factor]"),
]
Layers = Annotated[bool, Option("--layers", help="A row for each layer G (x) A, not each factor.")]
Jobs = Annotated[
    int | None,
    Option("--jobs", "-j", metavar="N", help="Cores to use. [default: those allowed]"),
]
Select = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Only names that match; * crosses /. Repeatable.")
]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Not these names. Repeatable.")]


def _selection(
    select: Select = None,
    exclude: Exclude = None,
    raw: Raw = False,
    precision: Precision = None,
    config: ConfigFile = None,
) -> "Selection":
    from kfac_cli.sources.selection import Selection

    return Selection(select or (), exclude or (), raw, precision, config)


class Damped(NamedTuple):
    damping: Damping = None
    relative_damping: RelativeDamping = None
    damping_mode: Mode = None
    curvature: Kind = None


def _output(
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write to .npy, .npz, .safetensors, FILE.h5[:NAME], or - for standard output.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a file or name that exists.")] = False,
    dtype: Annotated[ResultType | None, Option(help="[default: the inputs' type]")] = None,
) -> "Output":
    from kfac_cli.output.writer import Output

    return Output(output, force, dtype and str(dtype))


def _workers(
    jobs: Jobs = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Send the work to this Dask scheduler.")
    ] = None,
) -> "Workers":
    from kfac_cli.runtime.workers import Workers

    require_range("jobs", jobs, 1)
    return Workers(jobs, scheduler, COMMAND_LINE)


def _cores(jobs: Jobs = None) -> "Workers":
    return _workers(jobs)


Dampings = Annotated[Damped, Group(Damped)]
Selecting = Annotated["Selection", Group(_selection)]
Writing = Annotated["Output", Group(_output)]
Cluster = Annotated["Workers", Group(_workers)]
Cores = Annotated["Workers", Group(_cores)]
