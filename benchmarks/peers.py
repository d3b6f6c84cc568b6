"""The scripts that people write instead of using kfac: `python peers.py NAME ARGUMENT...`.

Each saves its answer as peer.npy. Those that take a type also give the float64 reference.
"""

import sys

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


if __name__ == "__main__":
    np.save("peer.npy", globals()[sys.argv[1]](*sys.argv[2:]))
