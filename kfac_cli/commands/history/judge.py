"""The rules of `history`, which judge a run against its own past."""

from typing import NamedTuple

from kfac_cli.commands.history.rules.breaks import non_finite, restarted
from kfac_cli.commands.history.rules.growth import Growth
from kfac_cli.commands.history.rules.stillness import frozen, no_gradient, stale
from kfac_cli.commands.history.run import Run, Track
from kfac_cli.commands.history.signs import Sign


class Judgement(NamedTuple):
    signs: list[Sign]  # by checkpoint, and there the likeliest cause first
    scores: dict[tuple[Track, int], float]  # how unusual each layer's growth is; 1 is the limit


def judge(run: Run) -> Judgement:
    # After a lost state everything else looks odd, so nothing is compared across one.
    signs = [*restarted(run)]
    restarts = {sign.at for sign in signs}
    growth = Growth(run, restarts)
    signs += growth.signs()
    spiked = {mark for sign in signs if sign.rule == "blow-up" for mark in sign.marks}
    signs += [x._replace(after=growth.began_after(x.at, x.track)) for x in non_finite(run)]
    signs += [*frozen(run, restarts), *no_gradient(run, restarts, spiked)]
    # A layer that freezes between two checkpoints first shows by the refresh that it missed.
    freezing = {(sign.track, sign.at - 1) for sign in signs if sign.rule == "frozen"}
    signs += [sign for sign in stale(run, restarts) if (sign.track, sign.at) not in freezing]
    return Judgement(
        sorted(signs, key=lambda x: (x.at, x.severity != "error", x.order)), growth.scores()
    )
