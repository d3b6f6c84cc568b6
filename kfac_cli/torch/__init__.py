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
    from kfac_cli.torch.recorder import Recorder
except ModuleNotFoundError as error:
    error.add_note("The recorder needs PyTorch: install kfac-cli[torch].")
    raise

__all__ = ["Recorder", "record"]


@contextmanager
def record(
    model: Any,
    path: str | os.PathLike[str],
    *,
    grad_scale: float,
    mask: Any = None,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    sequence_first: Sequence[str] = (),
    force: bool = False,
) -> Iterator[Recorder]:
    """Save the inputs and output gradients of the passes that the block runs through `model`.

    `grad_scale` turns the loss into a sum: the batch size for a mean, the number of tokens for a
    mean over tokens, 1 for a sum. `mask` is [N, T], with 1 for a real position. `select`, `exclude`
    and `sequence_first` are globs on the names of modules. The last is for inputs [T, N, ...].
    """
    globs = ([x] if isinstance(x, str) else list(x) for x in (select, exclude, sequence_first))
    with (
        new_recording(os.fspath(path), force) as file,
        closing(Recorder(model, file, *globs)) as recorder,
    ):
        recorder.next(grad_scale=grad_scale, mask=mask)
        recorder.attach()
        yield recorder
        recorder.finish()
    for what, said in (("not recorded", recorder.skipped), ("recorded, but", recorder.notes)):
        if said:
            warnings.warn(f"{os.fspath(path)}: {what}:{_by_reason(said)}", stacklevel=3)


def _by_reason(reasons: Mapping[str, str]) -> str:
    names = defaultdict[str, list[str]](list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return "".join(f"\n  {some(x, 20)}: {reason}" for reason, x in names.items())
