"""Optimisers written from their papers, which give checkpoints as PyTorch's would be saved."""

import numpy as np

SHAPES = {"fc1.weight": (12, 8), "fc1.bias": (12,), "fc2.weight": (12, 12), "fc3.weight": (4, 12)}
ADAMW = {"eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "maximize": False}


def _start(seed, scale):
    rng = np.random.default_rng(seed)
    model = {name: np.float32(0.3 * rng.normal(size=shape)) for name, shape in SHAPES.items()}
    # Gradients differ by orders of magnitude from row to row, as real ones do.
    sizes = {name: 10 ** rng.uniform(-2, 0, shape[0]) * scale for name, shape in SHAPES.items()}

    def gradient(name):
        return np.float32((rng.normal(size=SHAPES[name]).T * sizes[name]).T)

    return model, gradient


def _checkpoint(steps, model, states, group):
    group = {"lr": 1e-3, "params": list(range(len(model)))} | group
    optimiser = {"state": dict(enumerate(states)), "param_groups": [group]}
    return {"step": steps, "model": model, "optimizer": optimiser}


def adamw(steps=50, seed=0, betas=(0.9, 0.999), scale=1e-2):
    model, gradient = _start(seed, scale)
    states = []
    for name, weight in model.items():
        m, v = np.zeros_like(weight), np.zeros_like(weight)
        for _ in range(steps):
            g = gradient(name)
            m = betas[0] * m + (1 - betas[0]) * g
            v = betas[1] * v + (1 - betas[1]) * g * g
        states.append({"step": np.array(steps, np.float32), "exp_avg": m, "exp_avg_sq": v})
    return _checkpoint(steps, model, states, ADAMW | {"betas": betas})


def soap(steps=50, seed=0, beta=0.95, period=10, scale=1e-2):
    model, gradient = _start(seed, scale)
    del model["fc1.bias"]
    states = []
    for name, weight in model.items():
        g = gradient(name)
        factors = [(1 - beta) * g @ g.T, (1 - beta) * g.T @ g]
        bases = [np.linalg.eigh(factor)[1][:, ::-1].copy() for factor in factors]
        m, v = np.zeros_like(weight), np.zeros_like(weight)
        for step in range(1, steps + 1):
            g = gradient(name)
            m = beta * m + (1 - beta) * g
            v = beta * v + (1 - beta) * (bases[0].T @ g @ bases[1]) ** 2
            factors = [
                beta * f + (1 - beta) * x @ x.T for f, x in zip(factors, (g, g.T), strict=True)
            ]
            if step % period == 0:
                bases = [np.linalg.qr(f @ q)[0] for f, q in zip(factors, bases, strict=True)]
        state = {"step": steps, "exp_avg": m, "exp_avg_sq": v, "GG": factors, "Q": bases}
        states.append(state | {"shampoo_beta": beta, "precondition_frequency": period})
    group = {"betas": (beta, beta), "eps": 1e-8, "shampoo_beta": -1, "normalize_grads": False}
    group |= {"precondition_frequency": period, "precondition_1d": False, "correct_bias": True}
    return _checkpoint(steps, model, states, group)


def with_states(states, group, steps=50):
    """A checkpoint in which each parameter's state is `states(weight)`."""
    model, _ = _start(0, 1)
    return _checkpoint(steps, model, [states(weight) for weight in model.values()], group)
