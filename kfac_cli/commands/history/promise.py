"""`last_good` is a promise: the checkpoint is whole, and passes what `check` can test quickly."""

from collections.abc import Sequence

from kfac_cli.commands.check.quick import quick_errors
from kfac_cli.commands.history.reading import Request
from kfac_cli.commands.history.rule import Mark, Sign
from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.tracks import Track
from kfac_cli.report.content import Finding
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.opening import Sources

# These say that a layer has had no gradient. Only a run shows whether it was meant to have one.
NEVER_TRAINED = "zero", "missing"


def last_good(
    run: Run, signs: Sequence[Sign], request: Request, workers: Workers
) -> tuple[int | None, list[Sign]]:
    """Return the place of the last checkpoint that is fit to resume from, or None if none is.

    The candidates are those from before every error of `signs` began, the latest first. With the
    place come the signs of what `check` found in those that it passed over.
    """
    errors = [sign for sign in signs if sign.severity == "error"]
    latest = min((sign.after for sign in errors), default=len(run.checkpoints) - 1)
    by_array = {name: x for x in run.tracks for name in (x.title, x.layer.name, *x.arrays)}
    # Of a fault that several checkpoints have, the earliest sign replaces the later.
    faults: dict[tuple[str, str], Sign] = {}
    for at in range(latest, -1, -1):
        checkpoint = run.checkpoints[at]
        if checkpoint.lacks:
            continue
        with Sources(request.raw, request.config, request.names) as opened:
            snapshot = checkpoint.candidate.open(opened)
            findings = quick_errors(snapshot, request.selection, request.config, workers)
        is_sound = True
        for finding in findings:
            track = by_array.get(finding.name) or by_array.get(finding.layer or "")
            if finding.rule not in NEVER_TRAINED or _is_trained(track):
                key = finding.rule, finding.name
                faults[key] = _sign(finding, at, track, faults.get(key))
                is_sound = False
        if is_sound:
            return at, list(faults.values())
    return None, list(faults.values())


def _is_trained(track: Track | None) -> bool:
    """Return whether the layer has factors that are not zero at some checkpoint."""
    return track is not None and any(x.norm for point in track.points for x in point.axes)


def _sign(finding: Finding, at: int, track: Track | None, later: Sign | None) -> Sign:
    """Return `finding` as a sign, which also marks where the `later` one of its kind shows."""
    return Sign(
        f"in {finding.name}, {finding.evidence}",
        finding.advice,
        severity="error",
        at=at,
        after=at - 1,
        track=track,
        marks=[Mark(track, later.at), *later.marks] if later else (),
        order=0,
        rule=finding.rule,
    )
