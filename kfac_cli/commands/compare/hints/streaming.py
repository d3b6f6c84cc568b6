"""The hints that repeat the comparison with one thing changed. They are tried at any size."""

from kfac_cli.commands.compare.hint import Hint
from kfac_cli.commands.compare.pair import ArrayPair
from kfac_cli.model import views
from kfac_cli.numerics.differences.reshaped import flat
from kfac_cli.numerics.precision import RTOL


class Transposed(Hint):
    """One array is the transpose of the other.

    The hint is given if actual passes with its last two axes exchanged, at the comparison's own
    tolerance. The vectors of an eigenbasis may have other signs as well.

    Why it matters: A square matrix has the right shape either way, so nothing fails, and the
    update is wrong.

    Example: PyTorch keeps a linear layer's weight as [out, in], and Flax as [in, out].

    What to do: Transpose one side. For an eigenbasis, check that its vectors are its columns.
    """

    name = "transposed"
    order = 20

    def cause(self, pair: ArrayPair) -> str | None:
        if pair.actual.ndim < 2:
            return None
        if not pair.comparison.judge(views.transposed(pair.actual), pair.expected).passed:
            return None
        return "it would pass transposed: usually [in, out] against [out, in]."


class Bias(Hint):
    """One array has a last row, a last column or both that the other lacks.

    The hint is given if one array is longer by exactly one, along one or both of its last two
    axes, and the entries that they share pass at the comparison's own tolerance.

    Why it matters: The two sides precondition the bias differently: one with the weight, and the
    other apart from it or not at all.

    Example: A layer with 64 inputs has an A of 65x65 if a 1 is appended to each input for the
    bias, and of 64x64 if not.

    What to do: Append the column of ones on both sides, or on neither.
    """

    name = "bias"
    order = 30

    def cause(self, pair: ArrayPair) -> str | None:
        actual = pair.actual.shape
        expected = pair.expected.shape
        if len(actual) != len(expected) or actual[:-2] != expected[:-2]:
            return None
        lengths = list(zip(actual, expected, strict=True))
        surplus = {m - n for m, n in lengths if m != n}
        common = tuple(min(m, n) for m, n in lengths)
        if surplus not in ({1}, {-1}) or 0 in common:
            return None
        corners = views.Corner(pair.actual, common), views.Corner(pair.expected, common)
        if not pair.comparison.judge(*corners).passed:
            return None
        larger = "actual" if surplus == {1} else "expected"
        return f"it would pass without {larger}'s last row or column, which may be a bias."


class Reshaped(Hint):
    """The shapes differ, and the entries agree in order.

    The hint is given if the two arrays have as many entries, and pass at the comparison's own
    tolerance when each is read row by row.

    Why it matters: The numbers are right, so only the way in which they are saved differs.

    Example: One side keeps a convolution's update as [out, in, height, width], and the other as
    [out, in * height * width].

    What to do: Give --reshape, or save both in one shape.
    """

    name = "reshaped"
    order = 35

    def cause(self, pair: ArrayPair) -> str | None:
        if pair.actual.shape == pair.expected.shape or pair.actual.size != pair.expected.size:
            return None
        if not pair.comparison.judge(flat(pair.actual), flat(pair.expected)).passed:
            return None
        return "the entries agree in order, and only the shapes differ."


class Rounding(Hint):
    """The two differ by no more than bfloat16's rounding.

    The hint is given if two arrays of floats pass at a relative tolerance of 0.016, which is that
    of bfloat16, the coarsest type in common use for arithmetic. It is tried last, since any small
    fault would pass too. For that reason it is withheld where a saved setting differs, or where
    another array of the same optimiser's parameter differs by more than rounding.

    Why it matters: A result that is saved as float32 may have been computed with fewer digits,
    and then fails float32's tolerance though the code is right.

    Example: A factor that is summed with TF32 products is off by about 1e-3.

    What to do: Turn off mixed precision and TF32, and compare again. If they are meant, give
    --precision or --rtol.
    """

    name = "rounding"
    order = 2000

    def cause(self, pair: ArrayPair) -> str | None:
        if pair.integers:
            return None
        loose = pair.comparison.tolerance._replace(rtol=RTOL["bfloat16"])
        comparison = pair.comparison._replace(tolerance=loose)
        if not comparison.judge(pair.actual, pair.expected).passed:
            return None
        return f"it would pass at bfloat16's tolerance, a relative {loose.rtol:g}."
