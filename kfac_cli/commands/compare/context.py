"""What two sources say of a pair of their arrays, for the hints."""

from numbers import Real

from kfac_cli.commands.compare.hints.pair import Context
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot


class Known:
    def __init__(self, *snapshots: Snapshot) -> None:
        self.snapshots = snapshots
        self.axes = {
            part.covariance: (block, part)
            for snapshot in snapshots
            for block in snapshot.layers
            for part in block.axes
        }

    def context(self, left: Entry, right: Entry) -> Context:
        side = next((self.axes[x][1].side for x in (left, right) if x in self.axes), None)
        others = set(self.axes[right][0].covariances) - {right} if right in self.axes else set()
        m, n = map(self._count, (left, right), self.snapshots)
        partner = others.pop().array if len(others) == 1 else None
        return Context(side, partner, (m, n) if m and n else None)

    def _count(self, entry: Entry, snapshot: Snapshot) -> float | None:
        """What a sum was divided by: a library's count, or the one that `factors` noted."""
        if entry.array.unit != 1:
            return 1 / entry.array.unit
        facts = snapshot.attributes.get(entry.name, dict)()
        side = self.axes[entry][1].side if entry in self.axes else None
        if str(facts.get("command")) != "factors" or str(facts.get("normalize")) == "none":
            return None
        by_examples = side == "G" and str(facts.get("normalize")) == "examples"
        number = facts.get("examples" if by_examples else "samples")
        return float(number) if isinstance(number, Real) else None
