"""A run: its checkpoints in order, and each layer's track. Only the last sketches are held."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high

from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.commands.history.stats import BadArray, CheckpointStats, LayerStats
from kfac_cli.commands.history.tracks import Point, Track, point_of
from kfac_cli.model.records import Records
from kfac_cli.numerics.fingerprint import change

Layers = dict[Hashable, LayerStats]


@dataclass
class Checkpoint:
    """What is known of one checkpoint as a whole."""

    candidate: Candidate  # by which it can be opened again
    libraries: tuple[str, ...]
    bad: list[BadArray]
    records: Records  # its `log` and `rates` hold only the steps since the checkpoint before
    unselected_counter: int = 0  # the highest among the layers that are left out
    by_weights: bool = False  # are the distances those of its weights, or else of its factors?
    # The median change of its layers since the checkpoint before, and since the one before that.
    distance: float | None = None
    second_distance: float | None = None
    factor_distance: float | None = None  # likewise, of its factors even where it has weights
    shares_layers: bool = True  # with the checkpoint before

    @property
    def source(self) -> str:
        """Its folder, or else the file with its weights."""
        return self.candidate.text

    @property
    def step(self) -> int:
        """The step at which it was saved."""
        return self.candidate.step

    @property
    def files(self) -> Sequence[str]:
        """The paths that it is made of, its JSON records included."""
        return self.candidate.files

    @property
    def lacks(self) -> Sequence[str]:
        """The kinds of file that its neighbours have and it has not."""
        return self.candidate.lacks


class Run:
    """It grows by one checkpoint at a time, in the order of their steps."""

    def __init__(self) -> None:
        self.checkpoints: list[Checkpoint] = []
        self.later_records = Records()  # what the run logged after its last checkpoint
        self._tracks: dict[Hashable, Track] = {}
        self._last: Layers = {}
        self._before_last: Layers = {}

    @property
    def tracks(self) -> list[Track]:
        """Every layer's track, in the order in which they first appear."""
        return list(self._tracks.values())

    @property
    def listed(self) -> list[Track]:
        """The tracks that get rows. Beside curvature, biases and untrained weights get none."""
        if not any(track.has_curvature for track in self.tracks):
            return self.tracks
        return [x for x in self.tracks if x.has_curvature or (x.is_matrix and x.has_state)]

    @property
    def points(self) -> Iterator[Point]:
        """Every layer at every checkpoint."""
        return (point for track in self._tracks.values() for point in track.points)

    def repeats(self, stats: CheckpointStats) -> bool:
        """Return whether `stats` are those of a copy of the last checkpoint."""
        new = _digests(_by_identity(stats.layers))
        last = _digests(self._last)
        # A copy may hold the model alone, so only what both have counts.
        shared = new.keys() & last.keys()
        return bool(shared) and all(new[key] == last[key] for key in shared)

    def add(self, candidate: Candidate, stats: CheckpointStats) -> None:
        """Append a checkpoint, and a point to the track of each of its layers."""
        layers = _by_identity(stats.layers)
        for key, new in layers.items():
            self._describe(key, new)
            point = point_of(len(self.checkpoints), candidate.step, new, self._last.get(key))
            self._tracks[key].points.append(point)
        records = stats.records
        if self.checkpoints:
            records = records.following(self.checkpoints[-1].records, self.checkpoints[-1].step)
        checkpoint = Checkpoint(
            candidate, stats.libraries, stats.bad, records, stats.unselected_counter
        )
        if self._last:
            by_weights = any(layer.weight and layer.is_matrix for layer in layers.values())
            checkpoint.by_weights = by_weights
            checkpoint.distance = _distance(layers, self._last, by_weights)
            checkpoint.second_distance = _distance(layers, self._before_last, by_weights)
            checkpoint.factor_distance = _distance(layers, self._last, by_weights=False)
            checkpoint.shares_layers = not layers.keys().isdisjoint(self._last)
        self.checkpoints.append(checkpoint)
        self._before_last = self._last
        self._last = layers

    def _describe(self, key: Hashable, stats: LayerStats) -> None:
        """Start the track for `key`, or complete one that began before there was any state."""
        has_state = stats.state is not None or stats.has_curvature
        track = self._tracks.get(key)
        if track is None or (has_state and not track.has_state):
            points = track.points if track else []
            self._tracks[key] = Track(
                stats.layer, stats.is_matrix, stats.has_curvature, has_state, stats.arrays, points
            )


def _by_identity(layers: Iterable[LayerStats]) -> Layers:
    """Return `layers` by what tells each one again in another checkpoint."""
    keyed: Layers = {}
    for stats in layers:
        # Positions shift when parameters come and go, so the model's name counts first.
        widths = tuple(axis.width for axis in stats.axes)
        key: Hashable = stats.weight_name or (stats.layer.model_name or stats.layer.name, widths)
        if key in keyed:
            key = (key, stats.layer.name)
        keyed[key] = stats
    return keyed


def _digests(layers: Layers) -> dict[Hashable, int]:
    """Return the digest of every weight and factor, by its layer and its place there."""
    digests: dict[Hashable, int] = {}
    for key, stats in layers.items():
        if stats.weight:
            digests[key, "weight"] = stats.weight.digest
        for index, axis in enumerate(stats.axes):
            digests[key, index] = axis.factor.digest
        if stats.state and stats.state.first_norm is not None:
            digests[key, "moment"] = hash(repr(stats.state.first_norm))
    return digests


def _distance(new: Layers, old: Layers, by_weights: bool) -> float | None:
    """Return the median change of those weight matrices, or else factors, that have changed."""
    changes: list[float | None] = []
    for key in new.keys() & old.keys():
        now, then = new[key], old[key]
        if not by_weights and len(now.axes) == len(then.axes):
            pairs = zip(now.axes, then.axes, strict=True)
            changes += [change(axis.factor, earlier.factor) for axis, earlier in pairs]
        elif by_weights and now.weight and then.weight and now.is_matrix:
            changes.append(change(now.weight, then.weight))
    moved = [size for size in changes if size]
    return median_high(moved) if moved else None
