"""Inputs and plain reference answers that the tests share."""

import io
import itertools
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import msgpack
import numpy as np

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
KFAC = [sys.executable, "-m", "kfac_cli"]


def with_spectrum(eigenvalues, seed=0):
    n = len(eigenvalues)
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((n, n)))[0]
    matrix = (rotation * eigenvalues) @ rotation.T
    return (matrix + matrix.T) / 2


def gram(n, samples=None, seed=0, dtype=np.float64):
    x = np.random.default_rng(seed).standard_normal((samples or 4 * n, n))
    return (x.T @ x / len(x)).astype(dtype)


def noise(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def save(**arrays):
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)


def save_h5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values


def load_h5(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda k, v: found.update({k: v[()]}) if hasattr(v, "shape") else None)
    return found


def bfloat16_bits(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def loop_patches(x, kernel, stride, padding, dilation):
    """[N, H', W', C * kh * kw] from x [N, C, H, W], one tap at a time."""
    x = np.pad(x, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2])
    size = [(x.shape[2 + k] - dilation[k] * (kernel[k] - 1) - 1) // stride[k] + 1 for k in (0, 1)]
    out = np.zeros((len(x), *size, x.shape[1], *kernel))
    for h, w, i, j in itertools.product(*map(range, (*size, *kernel))):
        out[:, h, w, :, i, j] = x[
            :, :, h * stride[0] + i * dilation[0], w * stride[1] + j * dilation[1]
        ]
    return out.reshape(len(x), *size, -1)


def dense_layer(a, g, damping, mode):
    """The damped G (x) A, which acts on a gradient flattened row by row."""
    if mode == "exact":
        return np.kron(g, a) + damping * np.eye(len(a) * len(g))
    on_a = on_g = damping
    if mode == "pi":
        pi = np.sqrt(np.diag(a).mean() / np.diag(g).mean())
        on_a, on_g = pi * np.sqrt(damping), np.sqrt(damping) / pi
    return np.kron(g + on_g * np.eye(len(g)), a + on_a * np.eye(len(a)))


def relative(actual, expected):
    return np.linalg.norm(np.asarray(actual, float) - expected) / np.linalg.norm(expected)


def shell(*arguments, **options):
    return subprocess.run([*KFAC, *map(str, arguments)], capture_output=True, **options)


def peak_mebibytes(*arguments):
    """Measured from a small parent, since a child's peak starts at its parent's size."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, *KFAC, *arguments]))
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


class Name(str):
    """Pickles as the global `module.name`, which need not exist."""


class Call:
    """Pickles as a call of the named function, then a BUILD with `state`."""

    def __init__(self, function, *arguments, state=None):
        self.function, self.arguments, self.state = Name(function), arguments, state


class Storage:
    def __init__(self, values, kind="FloatStorage", device="cpu"):
        self.values, self.kind, self.device = np.ascontiguousarray(values), kind, device


def tensor(values, shape=None, strides=None, offset=0):
    """A tensor as `torch.save` pickles it: of float32 `values`, or a view of a Storage."""
    storage = values if isinstance(values, Storage) else Storage(np.asarray(values, np.float32))
    shape = np.shape(getattr(values, "values", values)) if shape is None else shape
    strides = strides or tuple(int(np.prod(shape[k + 1 :])) for k in range(len(shape)))
    hooks = Call("collections.OrderedDict")
    return Call("torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, False, hooks)


def save_checkpoint(path, tree, order="little"):
    """Writes the zip format of `torch.save`, without PyTorch."""
    storages, data = [], io.BytesIO()

    class Pickler(pickle._Pickler):
        def persistent_id(self, node):
            if not isinstance(node, Storage):
                return None
            if node not in storages:
                storages.append(node)
            key = str(storages.index(node))
            return "storage", Name(f"torch.{node.kind}"), key, node.device, node.values.size

        def save(self, node, save_persistent_id=True):
            if isinstance(node, Name):
                self.write(b"c%s\n%s\n" % tuple(node.encode().rsplit(b".", 1)))
            elif isinstance(node, Call):
                self.save(node.function)
                self.save(node.arguments)
                self.write(pickle.REDUCE)
                if node.state is not None:
                    self.save(node.state)
                    self.write(pickle.BUILD)
            else:
                super().save(node, save_persistent_id)

    Pickler(data, protocol=2).dump(tree)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), data.getvalue())
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), order)
        for key, storage in enumerate(storages):
            archive.writestr(zipfile.ZipInfo(f"archive/data/{key}"), storage.values.tobytes())


def save_msgpack(path, tree):
    """As Flax's `to_bytes` does."""

    def packed(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    Path(path).write_bytes(msgpack.packb(tree, default=packed))


def save_orbax(folder, arrays, zarr3=False):
    """One zarr array for each leaf, as Orbax does without OCDBT."""
    import tensorstore

    leaves = {}
    for name, values in arrays.items():
        keys = name.split("/")
        store = {"driver": "file", "path": f"{Path(folder).resolve()}/{'.'.join(keys)}/"}
        spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}
        layout = tensorstore.ChunkLayout(chunk_shape=[2] * values.ndim)
        options = {"dtype": values.dtype, "shape": values.shape, "chunk_layout": layout}
        spec["store_data_equal_to_fill_value"] = True
        tensorstore.open(spec, create=True, **options).result().write(values).result()
        value = {"value_type": "np.ndarray", "skip_deserialize": False}
        leaves[name] = {"key_metadata": [{"key": key} for key in keys], "value_metadata": value}
    metadata = {"tree_metadata": leaves, "use_ocdbt": False, "use_zarr3": zarr3}
    metadata["store_array_data_equal_to_fill_value"] = True
    Path(folder, "_METADATA").write_text(json.dumps(metadata))


def gradients(steps, seed, shrink, shape=(12, 9)):
    """Correlated along both axes, and multiplied by `shrink` at each step."""
    rng = np.random.default_rng(seed)
    left, right = (rng.standard_normal((n, n)) * 0.7 ** np.arange(n) for n in shape)
    return [left @ rng.standard_normal(shape) @ right.T * shrink**t for t in range(steps)]


def shampoo(steps, seed=0, shrink=1.0, beta=0.9, period=5, epsilon=1e-6):
    """The state dict of Distributed Shampoo, for one weight."""
    factors, roots = [np.zeros((n, n)) for n in (12, 9)], [np.eye(12), np.eye(9)]
    for t, g in enumerate(gradients(steps, seed, shrink), 1):
        factors = [beta * m + (1 - beta) * x @ x.T for m, x in zip(factors, (g, g.T), strict=True)]
        if t % period == 0:
            pairs = [np.linalg.eigh(m / (1 - beta**t)) for m in factors]
            roots = [(q * (w.clip(0) + epsilon) ** -0.25) @ q.T for w, q in pairs]
    held = {"factor_matrices": factors, "inv_factor_matrices": roots}
    held = {key: [np.float32(m) for m in matrices] for key, matrices in held.items()}
    group = {"params": [0], "betas": (0.9, beta), "epsilon": epsilon, "lr": 0.1}
    group |= {"precondition_frequency": period, "start_preconditioning_step": period}
    return {"state": {0: {"step": steps, "block_0": {"shampoo": held}}}, "param_groups": [group]}


def soap(steps, seed=0, shrink=1.0, beta=0.95, period=5):
    """The state dict of SOAP, for one weight."""
    factors, moment = [np.zeros((n, n)) for n in (12, 9)], np.zeros((12, 9))
    for t, g in enumerate(gradients(steps, seed, shrink)):
        factors = [beta * m + (1 - beta) * x @ x.T for m, x in zip(factors, (g, g.T), strict=True)]
        if not t:
            bases = [np.linalg.eigh(m)[1][:, ::-1] for m in factors]
            continue
        moment = beta * moment + (1 - beta) * (bases[0].T @ g @ bases[1]) ** 2
        if t % period == 0:
            bases = [np.linalg.qr(m @ q)[0] for m, q in zip(factors, bases, strict=True)]
    state = {"GG": [*map(np.float32, factors)], "Q": [*map(np.float32, bases)], "step": steps - 1}
    state |= {"exp_avg_sq": np.float32(moment), "exp_avg": g, "shampoo_beta": beta}
    return {
        "state": {0: state},
        "param_groups": [{"params": [0], "precondition_frequency": period}],
    }


def training(fault=None, start=45, every=10, stop=80, layers=3, seed=0, identity=False):
    """Checkpoints of a toy Shampoo with a model. `fault` strikes `fc1` from step `start`."""
    rng, beta, period, saved = np.random.default_rng(seed), 0.9, 5, {}
    weights = [rng.standard_normal((6, 5)) for _ in range(layers)]
    mixing = rng.standard_normal((6, 6))

    def blank():
        return [[identity * np.eye(n, dtype="f4") for n in (6, 5)] for _ in weights]

    factors, roots, count = blank(), [[np.eye(6), np.eye(5)] for _ in weights], 0
    for step in range(1, stop + 1):
        if fault == "restarted" and step == start:
            factors, count = blank(), 0
        count += 1
        for i, weight in enumerate(weights):
            ill = fault if i == 1 and step >= start else None
            g = mixing @ rng.standard_normal((6, 5)) * (1e-6 if identity else 1)
            g *= {"no-gradient": 0, "non-finite": np.nan}.get(ill, 1)
            g *= 100 if fault == "spike" and step == start else 1
            if fault == "blow-up" and step >= start:
                g *= 1 if ill else 2.0 ** (step - start)
                weight *= 1.4 if ill else 1
            if ill == "frozen" or (fault == "born frozen" and i == 1):
                continue
            weight -= 1e-3 * np.sign(g)
            pairs = zip(factors[i], (g, g.T), strict=True)
            factors[i] = [np.float32(beta * m + (1 - beta) * x @ x.T) for m, x in pairs]
            if count % period == 0 and ill != "stale":
                roots[i] = [m + np.eye(len(m)) * count for m in factors[i]]  # it need only change
        if step % every == 0:
            held = [
                {"factor_matrices": x, "inv_factor_matrices": y}
                for x, y in zip(factors, roots, strict=True)
            ]
            names = [f"fc{i}.weight" for i in range(layers)]
            group = {"params": [*range(layers)], "param_names": names, "betas": (0.9, beta)}
            group |= {"precondition_frequency": period, "epsilon": 1e-20, "lr": 0.1}
            state = {i: {"step": count, "block_0": {"shampoo": x}} for i, x in enumerate(held)}
            model = {name: np.float32(weight) for name, weight in zip(names, weights, strict=True)}
            saved[step] = {
                "step": step,
                "model": model,
                "optimizer": {"state": state, "param_groups": [group]},
            }
    return saved


def save_run(folder, checkpoints, name="step_{}.pkl"):
    Path(folder).mkdir(exist_ok=True, parents=True)
    for step, checkpoint in checkpoints.items():
        Path(folder, name.format(step)).write_bytes(pickle.dumps(checkpoint))
