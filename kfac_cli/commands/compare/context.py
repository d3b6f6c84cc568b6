"""What two sources say of a pair of their arrays, for the hints."""

from numbers import Real

from kfac_cli.commands.compare.pair import BatchSize, Context, Counts
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Entry, Layer, Side
from kfac_cli.model.snapshot import Snapshot


class Contexts:
    """Looks up the `Context` of any pair of arrays of two sources."""

    def __init__(self, actual: Snapshot, expected: Snapshot) -> None:
        self._actual = actual
        self._expected = expected
        self._layers: dict[Entry, Layer] = {}
        self._sides: dict[Entry, Side | None] = {}
        for layer in (*actual.layers, *expected.layers):
            for axis in layer.axes:
                if axis.covariance:
                    self._layers[axis.covariance] = layer
                    self._sides[axis.covariance] = axis.side

    def of(self, actual: Entry, expected: Entry) -> Context:
        """Return what is known of an array of the first source and one of the second."""
        actual_count = self.count(actual, self._actual)
        expected_count = self.count(expected, self._expected)
        counts = None
        if actual_count and expected_count:
            counts = Counts(actual_count, expected_count)
        batch = _batch_size(expected, self._expected) or _batch_size(actual, self._actual)
        return Context(self.side(actual, expected), self._partner(expected), counts, batch)

    def side(self, actual: Entry | None, expected: Entry | None) -> Side | None:
        """Return A or G, if either source has its array of a pair as that factor of a layer."""
        for entry in (actual, expected):
            if entry and entry in self._sides:
                return self._sides[entry]
        return None

    def _partner(self, factor: Entry) -> LazyArray | None:
        """Return the other factor of `factor`'s layer, if it has exactly one other."""
        if factor not in self._layers:
            return None
        others = set(self._layers[factor].covariances) - {factor}
        return others.pop().array if len(others) == 1 else None

    def count(self, entry: Entry, snapshot: Snapshot) -> float | None:
        """Return what a sum was divided by: a library's count, or the one that `factors` noted."""
        if entry.array.unit != 1:
            return 1 / entry.array.unit
        if entry.name not in snapshot.attributes:
            return None
        attributes = snapshot.attributes[entry.name]()
        normalize = str(attributes.get("normalize"))
        if str(attributes.get("command")) != "factors" or normalize == "none":
            return None
        by_examples = self._sides.get(entry) == "G" and normalize == "examples"
        number = attributes.get("examples" if by_examples else "samples")
        return float(number) if isinstance(number, Real) else None


def _batch_size(entry: Entry, snapshot: Snapshot) -> BatchSize | None:
    """Return the examples and the samples that `factors` noted with an array, if it noted both."""
    attributes = snapshot.attributes.get(entry.name, dict)()
    examples = attributes.get("examples")
    samples = attributes.get("samples")
    if not (isinstance(examples, Real) and isinstance(samples, Real)):
        return None
    batch = BatchSize(float(examples), float(samples))
    return batch if min(batch) > 0 else None
