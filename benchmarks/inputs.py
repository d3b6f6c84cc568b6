"""Seeded inputs for the benchmarks. Those with checkpoints need PyTorch."""

import functools
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
import scipy.linalg
from numpy.lib.format import open_memmap
from safetensors.numpy import save_file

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


def distilgpt2_factors() -> Iterator[tuple[str, str, int]]:
    """(layer, side, width) of the 48 factors."""
    sizes = {"c_attn": (768, 2304), "c_proj": (768, 768), "fc": (768, 3072), "out": (3072, 768)}
    for block in range(6):
        for name, widths in sizes.items():
            for side, width in zip("AG", widths, strict=True):
                yield f"h.{block}.{name}", side, width


@functools.cache
def covariance(width: int, seed: int) -> np.ndarray:
    """Of 2,048 samples whose scales fall off as a power law, so the wide ones are singular."""
    rng = np.random.default_rng([width, seed])
    mixing = np.linalg.qr(np.random.default_rng(width).standard_normal((width, width)))[0]
    x = (rng.standard_normal((2048, width)) * np.sqrt(power_law(width, exponent=1))) @ mixing
    return (x.T @ x / len(x)).astype(np.float32)


def model_and_moments(step: int) -> dict[str, object]:
    """The 24 weights of those layers, which drift with the step, and AdamW's state for them."""
    import torch

    widths = {(layer, side): width for layer, side, width in distilgpt2_factors()}
    model, states = {}, {}
    for i, layer in enumerate(dict.fromkeys(layer for layer, _ in widths)):
        shape = widths[layer, "G"], widths[layer, "A"]
        start, drift = np.random.default_rng(i).standard_normal((2, *shape), np.float32)
        model[f"{layer}.weight"] = torch.from_numpy(0.02 * start + 0.001 * step * drift)
        first = torch.from_numpy(1e-4 * np.roll(drift, step))
        second = first.square() + 1e-7
        states[i] = {"step": torch.tensor(100.0 * step), "exp_avg": first, "exp_avg_sq": second}
    group = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "maximize": False, "params": [*states]}
    return {"model": model, "optimizer": {"state": states, "param_groups": [group]}}


def checkpoint(path: Path, step: int = 1, moments: bool = False) -> None:
    """As kfac-pytorch saves it. Each factor is a mixture of two, which drifts with the step."""
    import torch

    layers: dict[str, dict[str, object]] = {}
    for i, (layer, side, width) in enumerate(distilgpt2_factors()):
        share = 0.5 + 0.4 * math.sin(step + i)
        mixed = share * covariance(width, 0) + (1 - share) * covariance(width, 1)
        layers.setdefault(layer, {})[side] = torch.from_numpy(mixed)
    more = model_and_moments(step) if moments else {}
    torch.save({"damping": 1e-3, "layers": layers} | more, path)


def run(path: Path, checkpoints: int) -> None:
    """Past the sixth they are links to the first six, so that all stay in the page cache.

    A run of links has no model or moments, whose counters would then repeat.
    """
    path.mkdir(exist_ok=True)
    for i in range(checkpoints):
        name = path / f"step_{i + 1}00.pt"
        if i < 6:
            checkpoint(name, i + 1, moments=checkpoints == 6)
        else:
            name.hardlink_to(path / f"step_{i % 6 + 1}00.pt")


def plain_factors(path: Path, bases: bool) -> None:
    import torch

    vectors = functools.cache(lambda n: np.float32(np.linalg.eigh(np.float64(covariance(n, 0)))[1]))
    held = {}
    for layer, side, width in distilgpt2_factors():
        held[f"{layer}/{side}"] = torch.tensor(covariance(width, 0))
        held |= {f"{layer}/Q{side}": torch.tensor(vectors(width))} if bases else {}
    torch.save(held, path)


def narrow_factors(path: Path, number: int) -> None:
    """Layers of two factors of width 8, each its own array."""
    x = np.random.default_rng(0).standard_normal((number, 32, 8), np.float32)
    save_file({f"l{i // 2}/{'AG'[i % 2]}": m for i, m in enumerate(x.mT @ x / 32)}, path)


def recording(path: Path, examples: int) -> None:
    """One 768 x 768 linear layer over 128 tokens, in the chunks that the recorder writes."""
    rng, total = np.random.default_rng(0), np.zeros((768, 768))
    with h5py.File(path, "w") as file:
        (group := file.create_group("fc")).attrs["module"] = "Linear"
        for role in ("input", "grad_output"):
            group.create_dataset(role, (examples, 128, 768), np.float32, chunks=(1, 128, 768))
        for n in range(examples):
            a, g = rng.standard_normal((2, 128, 768), np.float32)
            group["input"][n], group["grad_output"][n] = a, g
            total += g.T @ a
        group["weight_grad"] = np.float32(total)


def preconditioned(path: Path, width: int = 3072, damping: float = 1e-3) -> None:
    """A square layer with a gradient, and its update as float32 arithmetic gives it."""
    a, g = (factor(power_law(width), seed) for seed in (0, 1))
    grad = np.random.default_rng(2).standard_normal((width, width), np.float32)
    shift = damping * np.eye(width, dtype=np.float32)
    update = scipy.linalg.inv(g + shift) @ grad @ scipy.linalg.inv(a + shift)
    np.savez(path, A=a, G=g, grad=grad, update=update)


def _saved(make: Callable[[], np.ndarray]) -> Callable[[Path], None]:
    return lambda path: np.save(path, make())


MAKERS: dict[str, Callable[[Path], None]] = {
    "small.npy": _saved(lambda: factor(power_law(16))),
    "definite.npy": _saved(lambda: factor(power_law(WIDTH))),
    "singular.npy": _saved(lambda: factor(power_law(WIDTH, 2048))),
    "layer.npz": preconditioned,
    "resnet50.h5": resnet50,
    "resnet50_x10.h5": lambda path: resnet50(path, 10),
    "patches.npy": lambda path: samples(path, (SAMPLES, 576), True),
    "grads.npy": lambda path: samples(path, (SAMPLES, 64), False),
    "patches_x4.npy": lambda path: samples(path, (4 * SAMPLES, 576), True),
    "grads_x4.npy": lambda path: samples(path, (4 * SAMPLES, 64), False),
    "patches_x10.npy": lambda path: samples(path, (10 * SAMPLES, 576), True),
    "grads_x10.npy": lambda path: samples(path, (10 * SAMPLES, 64), False),
    "acts.npy": lambda path: samples(path, (128, 64, 56, 56), True),
    "acts_grads.npy": lambda path: samples(path, (128, 64, 56, 56), False),
    "acts_x10.npy": lambda path: samples(path, (1280, 64, 56, 56), True),
    "acts_grads_x10.npy": lambda path: samples(path, (1280, 64, 56, 56), False),
    "checkpoint.pt": checkpoint,
    "moments.pt": functools.partial(checkpoint, moments=True),
    "run": lambda path: run(path, 6),
    "run_x10": lambda path: run(path, 60),
    "factors.pt": lambda path: plain_factors(path, False),
    "bases.pt": lambda path: plain_factors(path, True),
    "5000.safetensors": lambda path: narrow_factors(path, 5000),
    "50000.safetensors": lambda path: narrow_factors(path, 50_000),
    "recording.h5": lambda path: recording(path, 256),
    "recording_x10.h5": lambda path: recording(path, 2560),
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


def remove(folder: Path, name: str) -> None:
    """Delete the input `name` if it is one."""
    if name not in MAKERS:
        return
    path = folder / name
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
