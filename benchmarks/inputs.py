"""Seeded inputs for the benchmarks. Each is made once and kept in the data folder."""

from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
from numpy.lib.format import open_memmap

WIDTH = 4608
SAMPLES = 128 * 56 * 56


def power_law(width: int, rank: int | None = None, exponent: float = 1.5) -> np.ndarray:
    """Eigenvalues i ** -exponent. The smallest lie within 0.03% of one another at 4,608."""
    index = np.arange(1.0, width + 1)
    return np.where(index <= (rank or width), index**-exponent, 0.0)


def factor(eigenvalues: np.ndarray, seed: int = 0) -> np.ndarray:
    """A dense float32 matrix with these eigenvalues and random eigenvectors."""
    width = len(eigenvalues)
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((width, width)))[0]
    rotation *= np.sqrt(eigenvalues)
    return (rotation @ rotation.T).astype(np.float32)


def resnet50_layers() -> Iterator[tuple[str, int, int]]:
    """(name, size of A, size of G) of the 54 layers."""
    yield "conv1", 3 * 49, 64
    inputs = 64
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        for block in range(blocks):
            name = f"layer{stage}.{block}"
            yield f"{name}.conv1", inputs, width
            yield f"{name}.conv2", 9 * width, width
            yield f"{name}.conv3", width, 4 * width
            if not block:
                yield f"{name}.downsample", inputs, 4 * width
            inputs = 4 * width
    yield "fc", 2049, 1000


def resnet50(path: Path, copies: int = 1) -> None:
    made: dict[int, np.ndarray] = {}
    with h5py.File(path, "w") as file:
        for copy in range(copies):
            for name, *sizes in resnet50_layers():
                for side, size in zip("AG", sizes, strict=True):
                    if size not in made:
                        made[size] = factor(power_law(size), size)
                    file[f"{copy}.{name}/{side}"] = made[size]


def samples(path: Path, shape: tuple[int, ...], rectified: bool) -> None:
    rng, out = np.random.default_rng(shape), open_memmap(path, "w+", np.float32, shape)
    for part in np.array_split(out, 64):
        values = rng.standard_normal(part.shape, np.float32)
        part[...] = np.maximum(values, 0) if rectified else values
    out.flush()


def half_gigabyte(path: Path, nudged: bool) -> None:
    """Eight 4,096-wide arrays. `nudged` moves every entry by about one rounding step."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for i in range(8):
            values = rng.standard_normal((4096, 4096), np.float32)
            file[f"l{i}/A"] = np.nextafter(values, np.inf) if nudged else values


def _saved(make: Callable[[], np.ndarray]) -> Callable[[Path], None]:
    return lambda path: np.save(path, make())


MAKERS: dict[str, Callable[[Path], None]] = {
    "small.npy": _saved(lambda: factor(power_law(16))),
    "definite.npy": _saved(lambda: factor(power_law(WIDTH))),
    "singular.npy": _saved(lambda: factor(power_law(WIDTH, 2048))),
    "huge.npy": _saved(lambda: factor(power_law(14_336))),
    "resnet50.h5": resnet50,
    "resnet50_x10.h5": lambda path: resnet50(path, 10),
    "patches.npy": lambda path: samples(path, (SAMPLES, 576), True),
    "grads.npy": lambda path: samples(path, (SAMPLES, 64), False),
    "patches_x10.npy": lambda path: samples(path, (10 * SAMPLES, 576), True),
    "grads_x10.npy": lambda path: samples(path, (10 * SAMPLES, 64), False),
    "acts.npy": lambda path: samples(path, (128, 64, 56, 56), True),
    "acts_grads.npy": lambda path: samples(path, (128, 64, 56, 56), False),
    "acts_x10.npy": lambda path: samples(path, (1280, 64, 56, 56), True),
    "acts_grads_x10.npy": lambda path: samples(path, (1280, 64, 56, 56), False),
    "left.h5": lambda path: half_gigabyte(path, False),
    "same.h5": lambda path: half_gigabyte(path, False),
    "nudged.h5": lambda path: half_gigabyte(path, True),
}


def ensure(folder: Path, name: str) -> None:
    """Make the input `name` if it is one and is not there yet."""
    if name in MAKERS and not (folder / name).exists():
        unfinished = folder / f"unfinished-{name}"
        MAKERS[name](unfinished)
        unfinished.rename(folder / name)
