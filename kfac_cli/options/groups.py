"""The groups of options that several commands take. Importing this does not load NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

from kfac_cli.choices import Curvature, DampingMode, FloatType, Format, ResultType
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.damping import Damping
from kfac_cli.options.damping import damping_from
from kfac_cli.options.declare import FilePath, InConfig, Options, declare

PER_RUN = InConfig.PER_RUN
PER_ARRAY = InConfig.PER_ARRAY


@dataclass(frozen=True, kw_only=True)
class Selecting(Options):
    """Which arrays a command works on."""

    select: Sequence[str] = declare(
        (), "Only names that match; * crosses /. Repeatable.", metavar="GLOB", config=PER_RUN
    )
    exclude: Sequence[str] = declare(
        (), "Not these names. Repeatable.", metavar="GLOB", config=PER_RUN
    )


@dataclass(frozen=True, kw_only=True)
class AsStored(Options):
    """Whether libraries' layouts are looked for."""

    raw: bool = declare(
        False, "Take the arrays as stored, with no library's layout.", config=PER_RUN
    )


@dataclass(frozen=True, kw_only=True)
class Opening(AsStored):
    """How a source is understood."""

    config: FilePath | None = declare(None, "A TOML file with a [tool.kfac] table.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class Naming(Options):
    """The names of an optimiser's parameters. Python callers may give the names themselves."""

    names: FilePath | Sequence[str] | None = declare(
        None, "The optimiser's parameters, one name a line.", metavar="FILE", config=PER_RUN
    )


@dataclass(frozen=True, kw_only=True)
class Rounding(Options):
    """The float type whose rounding is allowed for."""

    precision: FloatType | None = declare(
        None,
        "The type that the data had before it was widened and saved, such as bfloat16.",
        metavar="TYPE",
        config=PER_ARRAY,
    )


@dataclass(frozen=True, kw_only=True)
class NoRounding(Options):
    """`precision` for a command that judges no rounding. Released scripts may pass it."""

    precision: FloatType | None = declare(None, "Has no effect on this command.", metavar="TYPE")


@dataclass(frozen=True, kw_only=True)
class Damped(Options):
    """How much is added to the eigenvalues, and how a layer's factors share it."""

    damping: float | None = declare(
        None, "Add L to the eigenvalues.", metavar="L", least=0, config=PER_ARRAY
    )
    relative_damping: float | None = declare(
        None, "Damp by R times the mean eigenvalue.", metavar="R", least=0, config=PER_ARRAY
    )
    damping_mode: DampingMode | None = declare(
        None,
        "How a layer is damped. [default: the dump's library's, or else factor]",
        config=PER_ARRAY,
    )

    def given_damping(self) -> Damping | None:
        """Return the damping of either kind, or None if none was given. Both is an error."""
        return damping_from(self.damping, self.relative_damping)


@dataclass(frozen=True, kw_only=True)
class OfCurvature(Options):
    """Which eigenvalues stand for a layer."""

    curvature: Curvature | None = declare(
        None,
        "A layer's eigenvalues: those of G (x) A, or EK-FAC's corrected ones. "
        "[default: what the dump's library applies]",
        config=PER_RUN,
    )


@dataclass(frozen=True, kw_only=True)
class Limiting(Options):
    """The gate on condition numbers."""

    max_condition: float | None = declare(
        None, "Exit 1 if a condition number is above K.", metavar="K", least=1, config=PER_ARRAY
    )


@dataclass(frozen=True, kw_only=True)
class Forcing(Options):
    """Whether a result may take the place of what is there."""

    force: bool = declare(False, "Replace a file or name that exists.")


@dataclass(frozen=True, kw_only=True)
class Gating(Options):
    """How the findings of rules become a verdict."""

    strict: bool | None = declare(None, "Exit 1 on warnings too.", config=PER_RUN)
    ignore: Sequence[str] = declare(
        (), "Skip this rule. Repeatable.", metavar="RULE", config=PER_ARRAY
    )
    html: FilePath | None = declare(None, "Also write the report as one HTML page.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class Emptiness(Options):
    """Whether a source may pass with nothing in it to judge."""

    allow_empty: bool | None = declare(
        None, "Pass with nothing to judge, if no array holds NaN or Inf.", config=PER_RUN
    )


@dataclass(frozen=True, kw_only=True)
class Writing(Forcing):
    """Where a command's arrays go."""

    output: str | None = declare(
        None,
        "Write to .npy, .npz, .safetensors, FILE.h5[:NAME], or - for standard output.",
        metavar="FILE",
        flags=("--output", "-o"),
    )
    dtype: ResultType | None = declare(None, "[default: the inputs' type]")


@dataclass(frozen=True, kw_only=True)
class Cores(Options):
    """How much of this machine a command may use."""

    jobs: int | None = declare(
        None,
        "Cores to use. [default: those allowed]",
        metavar="N",
        flags=("--jobs", "-j"),
        least=1,
        config=PER_RUN,
    )


@dataclass(frozen=True, kw_only=True)
class Cluster(Cores):
    """Where the work runs."""

    scheduler: str | None = declare(
        None, "Send the work to this Dask scheduler.", metavar="ADDRESS", config=PER_RUN
    )


@dataclass(frozen=True, kw_only=True)
class Viewing(Options):
    """How the command line prints a result."""

    format: Format | None = declare(
        None, "junit and github are for check and history. [default: table]", config=PER_RUN
    )
    json: bool = declare(False, "Short for --format json.", config=PER_RUN)
    field: str | None = declare(
        None, "Print this column alone, in full precision.", metavar="KEY", config=PER_RUN
    )
    show_skipped: bool = declare(False, "List what was found and not judged.", config=PER_RUN)

    def chosen_format(self) -> Format:
        """Return the format that `format` or `json` asks for, or else the table."""
        if self.json and self.format not in (None, Format.JSON):
            raise InvalidParameterError(f"--json and --format {self.format} contradict each other.")
        return Format.JSON if self.json else self.format or Format.TABLE
