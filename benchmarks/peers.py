"""The scripts that people write instead of using kfac: `python peers.py NAME ARGUMENT...`.

Each saves its answer as peer.npy. Those that take a type also give the float64 reference.
"""

import glob
import pickle
import sys
import zipfile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Rows that are worked on at once: few enough to stay in the cache.
BLOCK_ROWS = 256


def map_npy(path):
    return np.asarray(np.load(path, mmap_mode="r"))


def blocks(values):
    return [slice(start, start + BLOCK_ROWS) for start in range(0, len(values), BLOCK_ROWS)]


def damped(factor, damping):
    """A float64 copy of `factor`, with `damping` added to its diagonal."""
    copy = factor.astype(np.float64)
    copy.flat[:: len(copy) + 1] += float(damping)
    return copy


def cond(path):
    return np.linalg.cond(map_npy(path).astype(np.float64))


def eigvalsh(path, damping="0"):
    values = np.linalg.eigvalsh(map_npy(path).astype(np.float64)) + float(damping)
    return values[-1] / values[0] if values[0] > 0 else np.inf


def cond_loop(path, damping):
    import h5py

    with h5py.File(path) as file:
        factors = (layer[side][()] for layer in file.values() for side in "AG")
        return [np.linalg.cond(damped(m, damping)) for m in factors]


def clamp(path, floor, dtype="float32"):
    values, vectors = np.linalg.eigh(map_npy(path).astype(np.float64))
    return ((vectors * np.maximum(values, float(floor))) @ vectors.T).astype(dtype)


def eigh_pair(path):
    """The two eigendecompositions that any fit in a layer's eigenbasis needs."""
    return [np.linalg.eigh(np.load(path)[side].astype(np.float64))[0] for side in "AG"]


def product(patches, grads):
    """The one-line script."""
    a = np.load(patches)
    return np.load(grads).T @ a / len(a)


def product_mapped(patches, grads):
    """The same with nothing copied, which is the quickest that NumPy gets."""
    a = map_npy(patches)
    return map_npy(grads).T @ a / len(a)


def product_float64(patches, grads):
    a = map_npy(patches)
    g = map_npy(grads)
    return sum(np.float64(g[rows]).T @ np.float64(a[rows]) for rows in blocks(a)) / len(a)


def moments(path, dtype="float32"):
    """Each column's mean and variance, a block at a time so that no temporary leaves the cache."""
    values = map_npy(path)
    sizes = []
    means = []
    variances = []
    for rows in blocks(values):
        block = values[rows].astype(dtype, copy=False)
        mean = block.mean(axis=0)
        centred = block - mean
        sizes.append(len(block))
        means.append(mean)
        variances.append(np.einsum("ij,ij->j", centred, centred) / len(block))
    mean = np.average(means, axis=0, weights=sizes)
    variance = np.average(variances + (means - mean) ** 2, axis=0, weights=sizes)
    return np.stack([mean, variance])


def im2col(acts, grads, dtype="float32"):
    """A and G of a 3x3 layer, an example at a time, in buffers that are used again."""
    images = map_npy(acts)
    gradients = map_npy(grads)
    examples, channels, height, width = images.shape
    padded = np.zeros((channels, height + 2, width + 2), dtype)
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2)).transpose(0, 3, 4, 1, 2)
    patches = np.empty(windows.shape, dtype)
    a = patches.reshape(9 * channels, -1)
    a_sum = g_sum = 0
    for image, gradient in zip(images, gradients, strict=True):
        padded[:, 1:-1, 1:-1] = image
        patches[...] = windows
        g = gradient.reshape(len(gradient), -1).astype(dtype, copy=False)
        a_sum += a @ a.T
        g_sum += g @ g.T
    return np.concatenate([a_sum.ravel(), g_sum.ravel()]) / (examples * height * width)


def unfold(acts, grads):
    """The same with PyTorch."""
    import torch

    images = torch.from_numpy(np.load(acts, mmap_mode="c"))
    gradients = torch.from_numpy(np.load(grads, mmap_mode="c"))
    a_sum = g_sum = 0
    for image, gradient in zip(images, gradients, strict=True):
        a = torch.nn.functional.unfold(image, 3, padding=1)
        g = gradient.flatten(1)
        a_sum += a @ a.T
        g_sum += g @ g.T
    return (torch.cat([a_sum.ravel(), g_sum.ravel()]) / images[:, 0].numel()).numpy()


def map_checkpoint(path):
    """A checkpoint of float32 tensors, memory-mapped, without PyTorch."""
    archive, data = zipfile.ZipFile(path), np.memmap(path, np.uint8, "r")
    members = {item.filename.split("/", 1)[1]: item for item in archive.infolist()}

    def tensor(key, offset, shape, *_):
        at = members[f"data/{key}"].header_offset
        start = at + 30 + int(data[at + 26 : at + 30].view("<u2").sum())
        return np.ndarray(shape, np.float32, data, start + 4 * offset)

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return tensor if name == "_rebuild_tensor_v2" else dict

        def persistent_load(self, storage):
            return storage[2]

    return Reader(archive.open(members["data.pkl"])).load()


def mapped(path):
    return factors_of(map_checkpoint(path))


def factors_of(checkpoint):
    return [layer[side] for layer in checkpoint["layers"].values() for side in "AG"]


def followed_arrays(checkpoint):
    """The factors and the weights, whose change from one checkpoint to the next is wanted."""
    return [*factors_of(checkpoint), *checkpoint["model"].values()]


def moments_of(checkpoint):
    states = checkpoint["optimizer"]["state"].values()
    return [state[key] for state in states for key in ("exp_avg", "exp_avg_sq")]


def statistics(folder, load, xp):
    """Each factor's and weight's trace, norm, finiteness and change, and each moment's norm."""
    rows = []
    before = None
    for path in sorted(glob.glob(f"{folder}/*.pt")):
        checkpoint = load(path)
        arrays = followed_arrays(checkpoint)
        norms = [xp.linalg.norm(m) for m in arrays]
        for i, m in enumerate(arrays):
            change = xp.linalg.norm(m / norms[i] - before[0][i] / before[1][i]) if before else 0
            rows += [m.trace(), norms[i], xp.isfinite(m).all(), change]
        for m in moments_of(checkpoint):
            rows += [xp.linalg.norm(m), xp.isfinite(m).all()]
        before = arrays, norms
    return [float(value) for value in rows]


def history_torch(folder):
    import torch

    return statistics(folder, lambda path: torch.load(path, mmap=True), torch)


def history_mapped(folder):
    return statistics(folder, map_checkpoint, np)


def history_dots(folder):
    """The same from two dot products an array. A norm shows NaN and Inf too."""
    rows = []
    before = None
    for path in sorted(glob.glob(f"{folder}/*.pt")):
        checkpoint = map_checkpoint(path)
        arrays = followed_arrays(checkpoint)
        norms = [float(np.vdot(m, m)) ** 0.5 for m in arrays]
        for i, m in enumerate(arrays):
            cosine = float(np.vdot(m, before[0][i])) / norms[i] / before[1][i] if before else 1
            rows += [m.trace(), norms[i], max(0, 2 - 2 * cosine) ** 0.5]
        rows += [np.vdot(m, m) ** 0.5 for m in moments_of(checkpoint)]
        before = arrays, norms
    return rows


def columns(path):
    """Those of `inspect`, in float32."""
    rows = []
    for m in mapped(path):
        norm, counts = np.linalg.norm(m), ((~np.isfinite(m)).sum(), (~m.any(axis=1)).sum())
        rows.append((m.trace(), norm, m.min(), m.max(), *counts, np.linalg.norm(m - m.T) / norm))
    return rows


def cholesky_loop(path, damping):
    """Only whether each damped factor is positive definite."""
    from scipy.linalg.lapack import dpotrf

    is_definite = []
    for m in mapped(path):
        _, failure = dpotrf(damped(m, damping).T, overwrite_a=True, clean=False)
        is_definite.append(failure == 0)
    return is_definite


def check_and_read(plain, with_moments):
    """`kfac check` on the checkpoint without moments, and then one pass over the bytes they add."""
    import os
    import subprocess
    import zlib

    kfac = os.path.join(os.path.dirname(sys.executable), "kfac")
    subprocess.run([kfac, "check", plain, "--damping", "1e-3"], check=True, capture_output=True)
    checksum, block = 0, bytearray(2**21)
    with open(with_moments, "rb") as stream:
        stream.seek(os.path.getsize(plain))
        while stream.readinto(block):
            checksum = zlib.crc32(block, checksum)
    return checksum


def cholesky_numpy(path, damping):
    """The same with NumPy, which raises where a factor is not."""
    return [np.linalg.cholesky(damped(m, damping))[-1, -1] > 0 for m in mapped(path)]


if __name__ == "__main__":
    np.save("peer.npy", globals()[sys.argv[1]](*sys.argv[2:]))
