"""`precondition`: the K-FAC update of one layer's gradient."""

from kfac_cli.choices import DampingMode
from kfac_cli.commands.measuring import (
    stated_modes,
)
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.selection import (
    only_layer,
)
from kfac_cli.commands.sources import Sources, described
from kfac_cli.core.precision import narrow
from kfac_cli.core.spectra import preconditioning
from kfac_cli.core.survey import frobenius
from kfac_cli.model.result import Column, Result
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
) -> Result:
    """`texts` are the gradient, then a layer or its A and G."""
    with Sources(raw) as opened:
        snapshots = [opened.one(text) for text in texts]
        gradient, last = snapshots[0].single(), snapshots[1]
        layer = only_layer(last) if len(texts) == 2 else next(iter(last.blocks), None)
        a, g = layer.covariances if layer and not texts[2:] else (s.single() for s in snapshots[1:])
        mode = mode or (layer.mode if layer else DampingMode.FACTOR)
        arrays, writer = (gradient.array, a.array, g.array), Writer(output, ["result"], snapshots)
        values, update, shifts = preconditioning.precondition(*arrays, damping, mode, precision)
    saved = narrow(update, output.result_type(arrays), "the update")
    heading = ["G^-1 @ grad @ A^-1", *stated_modes([mode], damping)[1]]
    heading += [f"{x.label}: {dims(x.shape)} {x.dtype}" for x in arrays]
    heading.append(f"result: {dims(saved.shape)} {saved.dtype}")
    one_pair = mode is DampingMode.FACTOR or (mode is DampingMode.PI and a.array.ndim == 2)
    norms = frobenius(values), frobenius(update)
    cosine = float(((values / norms[0]) * (update / norms[1])).sum()) if all(norms) else None
    row = {
        "damping_a": shifts[0].a if one_pair else None,
        "damping_g": shifts[0].g if one_pair else None,
        "gradient_norm": norms[0],
        "update_norm": norms[1],
        "cosine": None if cosine is None else min(cosine, 1.0),
    }
    parameters = {"damping": damping, "damping_mode": mode}
    result = Result("precondition", COLUMNS, parameters, [row], described(snapshots), heading)
    return writer.save(result, {"result": saved})
