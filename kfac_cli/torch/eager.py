"""Runs compiled code eagerly, since a compiled graph calls no hook that was added after it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def eagerly() -> Iterator[None]:
    """Set `torch.compile` aside inside the block. What it has compiled serves again afterwards."""
    # The compiler takes seconds to import, and nothing has been compiled unless it was.
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield
