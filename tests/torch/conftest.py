import warnings

import pytest


@pytest.fixture
def nn(torch, kfac):
    """torch.nn, in float64, with the recorder's warnings silenced."""
    torch.set_default_dtype(torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield torch.nn
    torch.set_default_dtype(torch.float32)
