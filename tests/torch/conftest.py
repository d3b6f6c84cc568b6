import warnings

import pytest


@pytest.fixture
def nn(torch, kfac):
    """torch.nn, seeded and in float64, with the recorder's warnings silenced."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield torch.nn
    torch.set_default_dtype(torch.float32)
