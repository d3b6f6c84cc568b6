"""The scripts that people write instead of using kfac: `python peers.py NAME ARGUMENT...`.

Each saves its answer as peer.npy. Those that take a type also give the float64 reference.
"""

import glob
import pickle
import sys
import zipfile

import numpy as np


def cond(path):
    return np.linalg.cond(np.load(path).astype(np.float64))


def eigvalsh(path, damping="0"):
    values = np.linalg.eigvalsh(np.load(path).astype(np.float64)) + float(damping)
    return values[-1] / values[0] if values[0] > 0 else np.inf


def cond_loop(path, damping):
    import h5py

    with h5py.File(path) as file:
        factors = (layer[side][()].astype(np.float64) for layer in file.values() for side in "AG")
        return [np.linalg.cond(m + float(damping) * np.eye(len(m))) for m in factors]


def clamp(path, floor, dtype="float32"):
    values, vectors = np.linalg.eigh(np.load(path).astype(np.float64))
    return ((vectors * np.maximum(values, float(floor))) @ vectors.T).astype(dtype)


def product(patches, grads, dtype="float32"):
    a, g = (np.load(path).astype(dtype, copy=False) for path in (patches, grads))
    return g.T @ a / len(a)


def moments(path, dtype="float32"):
    values = np.load(path).astype(dtype, copy=False)
    return np.stack([values.mean(axis=0), values.var(axis=0)])


def im2col(acts, grads, dtype="float32"):
    x, g = (np.load(path).astype(dtype, copy=False) for path in (acts, grads))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    a = windows.transpose(0, 2, 3, 1, 4, 5).reshape(-1, 9 * x.shape[1])
    g = g.transpose(0, 2, 3, 1).reshape(len(a), -1)
    return np.concatenate([(a.T @ a).ravel(), (g.T @ g).ravel()]) / len(a)


def unfold(acts, grads):
    import torch

    x, g = (torch.from_numpy(np.load(path)) for path in (acts, grads))
    a = torch.nn.functional.unfold(x, 3, padding=1).transpose(1, 2).flatten(0, 1)
    g = g.flatten(2).transpose(1, 2).flatten(0, 1)
    return (torch.cat([(a.T @ a).ravel(), (g.T @ g).ravel()]) / len(a)).numpy()


def mapped(path):
    """The factors of a checkpoint of float32 tensors, memory-mapped, without PyTorch."""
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

    return factors_of(Reader(archive.open(members["data.pkl"])).load())


def factors_of(checkpoint):
    return [layer[side] for layer in checkpoint["layers"].values() for side in "AG"]


def changes(folder, load, dot):
    """Each factor's trace, norm (which shows NaN and Inf) and change since the last checkpoint."""
    rows, before = [], None
    for path in sorted(glob.glob(f"{folder}/*.pt")):
        factors = [m.reshape(-1) for m in load(path)]
        norms = [float(dot(m, m)) ** 0.5 for m in factors]
        for i, m in enumerate(factors):
            cosine = float(dot(m, before[0][i])) / norms[i] / before[1][i] if before else 1
            trace = float(m[:: round(len(m) ** 0.5) + 1].sum())
            rows.append((trace, norms[i], max(0, 2 - 2 * cosine) ** 0.5))
        before = factors, norms
    return rows


def statistics(folder, load, xp):
    """As `changes`, written the way that the statistics are defined."""
    rows, before = [], None
    for path in sorted(glob.glob(f"{folder}/*.pt")):
        factors = load(path)
        norms = [xp.linalg.norm(m) for m in factors]
        for i, m in enumerate(factors):
            change = xp.linalg.norm(m / norms[i] - before[0][i] / before[1][i]) if before else 0
            rows.append([float(x) for x in (m.trace(), norms[i], xp.isfinite(m).all(), change)])
        before = factors, norms
    return rows


def history_torch(folder):
    import torch

    return statistics(folder, lambda path: factors_of(torch.load(path)), torch)


def history_mapped(folder):
    return statistics(folder, mapped, np)


def history_dots(folder):
    return changes(folder, mapped, np.dot)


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

    found = []
    for m in mapped(path):
        m = m.astype(np.float64)
        m.flat[:: len(m) + 1] += float(damping)
        found.append(dpotrf(m.T, overwrite_a=True, clean=False)[1] == 0)
    return found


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
    return [
        np.linalg.cholesky(m + float(damping) * np.eye(len(m)))[-1, -1] > 0 for m in mapped(path)
    ]


if __name__ == "__main__":
    np.save("peer.npy", globals()[sys.argv[1]](*sys.argv[2:]))
