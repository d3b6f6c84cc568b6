import numpy as np
import pytest

from kfac_cli.model import arrays
from kfac_cli.model.arrays import InMemory
from kfac_cli.numerics import survey as module
from tests.support import noise


@pytest.mark.parametrize("shape", [(11, 11), (7, 30), (5, 6, 6), (40,), (), (2, 3, 4, 5)])
@pytest.mark.parametrize("size", [4, 1024])
def test_survey_matches_numpy_at_any_block_size(shape, size, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", size)
    monkeypatch.setattr(module, "TILE", size)
    values = noise(*shape)
    if values.ndim > 1:
        values[..., 2, :] = values[..., 1, 1:] = values[..., -1, :-1] = 0
    facts = module.survey(InMemory(values))
    assert facts.frobenius == pytest.approx(np.linalg.norm(values.ravel()))
    assert (facts.min, facts.max) == (values.min(), values.max())
    if values.ndim in (2, 3):
        assert facts.zero_rows == (~values.any(axis=-1)).sum()
    if module.is_square(shape):
        assert facts.asymmetry == pytest.approx(
            np.linalg.norm(values - values.mT) / facts.frobenius
        )
    trace = values.trace() if shape == (11, 11) else np.nan
    assert facts.trace == pytest.approx(trace, nan_ok=True)
    assert (facts.shape, facts.dtype) == (shape, "float64")


def test_the_first_bad_index_is_first_in_c_order(monkeypatch):
    monkeypatch.setattr(module, "TILE", 4)
    values = np.zeros((9, 9))
    values[8, 0], values[3, 1], values[2, 8] = np.nan, np.inf, -np.inf
    bad = module.survey(InMemory(values)).bad
    assert (bad.total, bad.nans, bad.first) == (3, 1, (2, 8))
