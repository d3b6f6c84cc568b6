"""One batch of a layer: its inputs, its gradients and its mask, over the same samples."""

from typing import NamedTuple

from kfac_cli.model.arrays import Array, LazyArray, Shape
from kfac_cli.numerics.finite import require_finite
from kfac_cli.samples.geometry import Geometry
from kfac_cli.samples.masks import Mask
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.rows import Samples


class RealRows(NamedTuple):
    """The real samples in a range of a batch, in their stored type."""

    inputs: Array  # [real samples, in]
    grads: Array  # [real samples, out]
    kept: Array | None  # for each sample of the range, whether it is real; None with no mask


class Batch(NamedTuple):
    """A layer's inputs and output gradients, where row i of each belongs to sample i."""

    inputs: Samples
    grads: Samples
    geometry: Geometry
    mask: Mask | None = None

    @property
    def sides(self) -> tuple[Samples, Samples]:
        """Return the inputs and the gradients."""
        return self.inputs, self.grads

    @property
    def source_arrays(self) -> list[LazyArray]:
        """Return the arrays that the inputs and the gradients are read from."""
        return [self.inputs.array, self.grads.array]

    @property
    def grid(self) -> Shape:
        """Return the shape of the samples, such as [N, T], from the array with the most axes."""
        grids = [self.inputs.grid, self.grads.grid]
        if self.mask:
            grids.append(self.mask.flags.grid)
        return max(grids, key=len)

    @property
    def samples(self) -> int:
        """Return the number of real samples."""
        return self.mask.samples if self.mask else self.grads.count

    @property
    def examples(self) -> int | None:
        """Return N, or None if every array is flat, so that nothing tells N from T."""
        if len(self.grid) == 1:
            return None
        return self.mask.examples if self.mask else self.grid[0]

    def masked(self, mask: LazyArray | None) -> "Batch":
        """Return this batch with `mask`, which has 1 for a real sample and 0 for padding."""
        return self._replace(mask=Mask.over(mask, self.grid) if mask else None)

    def rows(self, start: int, stop: int, check_inputs: bool = True) -> RealRows:
        """Read the real samples among [start, stop), and raise if one holds NaN or Inf.

        Padding may hold anything. A caller that tests the inputs in a cheaper way of its own may
        turn `check_inputs` off.
        """
        if self.mask is None:
            inputs = self.inputs.rows(start, stop, check_inputs)
            return RealRows(inputs, self.grads.rows(start, stop), kept=None)
        kept = self.mask.kept(start, stop)
        inputs = self.inputs.rows(start, stop, checked=False)[kept]
        grads = self.grads.rows(start, stop, checked=False)[kept]
        require_finite(inputs, self.inputs.array)
        require_finite(grads, self.grads.array)
        return RealRows(inputs, grads, kept)

    def is_aligned(self) -> bool:
        """Return whether the inputs and the gradients have the same samples.

        One of them may have merged axes that the other keeps apart: [N, H, W] agrees with
        [N, H * W] and with [N * H * W].
        """
        inputs = self.inputs.grid
        grads = self.grads.grid
        if isinstance(self.inputs, Patches) and min(inputs[1:]) < 1:
            return False  # the kernel is larger than the padded image
        if len(inputs) == len(grads):
            return inputs == grads
        one_is_flat = len(inputs) == 1 or len(grads) == 1
        return self.inputs.count == self.grads.count and (one_is_flat or inputs[0] == grads[0])
