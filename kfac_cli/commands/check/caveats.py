"""Why a derived array was judged only in part, or not at all, in words."""

from kfac_cli.numerics.derived.verdicts import Partial, Skip

# Each one completes "judged only in part, as ...".
WHY_PARTIAL = {
    Partial.NO_FACTOR: "there is no sound factor beside it",
    Partial.NO_BASIS: "there is no sound basis and factor beside it",
    Partial.UNRECORDED: "the dump does not record how it follows from its factor",
    Partial.RANGE_TOO_WIDE: "its range is too wide for its type to keep its smallest eigenvalues",
    Partial.ILL_CONDITIONED: "it is too ill-conditioned for Newton's iteration to be exact",
    Partial.PSEUDO_INVERSE: "it is zero where its factor is, as a pseudo-inverse is",
    Partial.NOT_TRIANGULAR: "it is not triangular, as in some variants of PSGD",
    Partial.MISSED_REFRESH: "its parameter seems to have had no gradient at the last refresh",
}
WHY_SKIPPED = {
    Skip.NOT_YET_UPDATED: "it is still as the optimiser set it up, before its first update.",
}
