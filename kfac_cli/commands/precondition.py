"""`precondition`: the K-FAC update of one layer's gradient."""

from kfac_cli.choices import DampingMode
from kfac_cli.commands.analysis import state_modes
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.selection import describe, layer_arrays
from kfac_cli.core import preconditioning
from kfac_cli.core.precision import narrow
from kfac_cli.core.survey import frobenius
from kfac_cli.io.source import open_source
from kfac_cli.report import Column, Report
from kfac_cli.text import dims

COLUMNS = (
    Column("damping_a", "damping on A"),
    Column("damping_g", "damping on G"),
    Column("gradient_norm", "gradient norm"),
    Column("update_norm", "update norm"),
    Column("cosine", "cosine"),
)


def precondition(
    texts: list[str],
    damping: float,
    mode: DampingMode | None,
    precision: str | None,
    raw: bool,
    output: Output,
) -> Report:
    """`texts` are the gradient, then a layer or its A and G."""
    report = Report("precondition", COLUMNS, {"damping": damping})
    sources = [open_source(text, raw) for text in texts]
    describe(sources, report)
    gradient = sources[0].single()
    a, g = layer_arrays(sources[1]) if len(sources) == 2 else (s.single() for s in sources[1:])
    mode = mode or (a.layout.mode if a.layout else DampingMode.FACTOR)
    arrays = gradient.array, a.array, g.array
    report.heading.append("G^-1 @ grad @ A^-1")
    state_modes([mode], damping, report)
    writer = Writer(output, ["result"], sources, report)

    values, update, shifts = preconditioning.precondition(*arrays, damping, mode, precision)
    result = narrow(update, output.result_type(arrays), "the update")
    report.heading += [f"{x.label}: {dims(x.shape)} {x.dtype}" for x in arrays]
    report.heading.append(f"result: {dims(result.shape)} {result.dtype}")
    one_pair = mode is DampingMode.FACTOR or (mode is DampingMode.PI and a.array.ndim == 2)
    norms = frobenius(values), frobenius(update)
    cosine = float(((values / norms[0]) * (update / norms[1])).sum()) if all(norms) else None
    report.rows.append(
        {
            "damping_a": shifts[0].a if one_pair else None,
            "damping_g": shifts[0].g if one_pair else None,
            "gradient_norm": norms[0],
            "update_norm": norms[1],
            "cosine": None if cosine is None else min(cosine, 1.0),
        }
    )
    writer.save({"result": result})
    return report
