"""Records what each layer of a PyTorch model sees, for `kfac factors` and `kfac fisher`."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from kfac_cli.text import some
from kfac_cli.torch.recording_file import new_recording

try:
    from kfac_cli.torch.choosing import choose_modules, uncompiled
    from kfac_cli.torch.eager import eagerly
    from kfac_cli.torch.recorder import Recorder
except ModuleNotFoundError as error:
    error.add_note("The recorder needs PyTorch: install kfac-cli[torch].")
    raise

__all__ = ["Recorder", "record"]

# The most modules that one line of a warning names. `skipped` and `notes` have them all.
MOST_NAMES = 20


@contextmanager
def record(
    model: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    grad_scale: float | None = None,
    mask: Any = None,
    norms: bool = False,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    sequence_first: Sequence[str] = (),
    force: bool = False,
) -> Iterator[Recorder]:
    """Record the inputs and output gradients of the passes that run inside the `with` block.

        with record(model, "step.h5") as recording:
            recording.backward(model(x), y, loss="cross-entropy", fisher="exact")

    With no `path`, the recording stays in memory. Either way, `kfac_cli.factors` takes `recording`
    once the block has ended. Without `force`, only an earlier recording is replaced.

    To call `.backward()` yourself, give the `grad_scale` that turns your loss into a sum: the
    number of terms that it is a mean of. `mask` is [N, T], with 1 for a real position, or maps
    globs on module names to such masks. It defaults to the model's `attention_mask`. `norms` adds
    the norm layers. `select`, `exclude` and `sequence_first` are globs on the names of modules. The
    last is for inputs [T, N, ...].

    The file appears when the block ends, and a warning then names any module that was left out.
    """
    path = None if path is None else os.fspath(path)
    model = uncompiled(model)
    with new_recording(path, force) as file, eagerly():
        chosen = choose_modules(model, _globs(select), _globs(exclude), _globs(sequence_first))
        with closing(Recorder(model, file, chosen, norms)) as recorder:
            recorder.next(grad_scale=grad_scale, mask=mask)
            recorder.attach()
            yield recorder
            recorder.finish()
    # Level 3 is the user's `with`, past this generator and contextlib.
    if recorder.skipped:
        lines = _by_reason(recorder.skipped)
        warnings.warn(f"{file.label}: these modules were not recorded:{lines}", stacklevel=3)
    if recorder.notes:
        lines = _by_reason(recorder.notes)
        warnings.warn(
            f"{file.label}: these modules were recorded with a note:{lines}", stacklevel=3
        )


def _globs(given: Sequence[str]) -> list[str]:
    """Return one glob, or several, as a list."""
    return [given] if isinstance(given, str) else list(given)


def _by_reason(reasons: Mapping[str, str]) -> str:
    """Return an indented line for each distinct reason, with the modules that it is given for."""
    modules: dict[str, list[str]] = defaultdict(list)
    for name, reason in reasons.items():
        modules[reason].append(name)
    return "".join(f"\n  {some(names, MOST_NAMES)}: {reason}" for reason, names in modules.items())
