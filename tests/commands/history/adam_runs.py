"""Runs of a toy model under AdamW, whose gradients are noise with a pull towards a target."""

import numpy as np

from tests.optimisers import ADAMW

WIDTH = 16
NAMES = "attn.q_proj.weight", "attn.k_proj.weight", "fc1.weight", "fc2.weight", "fc3.weight"


class Training:
    """A fault is a function of this, which is called before every step."""

    def __init__(self, seed, names):
        self.rng = np.random.default_rng(seed)
        self.names = names
        self.weights = self.fresh()
        self.targets = {
            name: 1.5 * weight + self.noise() / 6 for name, weight in self.weights.items()
        }
        self.group = ADAMW | {"lr": 2e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
        self.states = {}
        self.step = 0
        self.gradient_scale = 0.01
        self.frozen, self.no_gradient, self.skips = set(), set(), False

    def noise(self):
        return self.rng.normal(size=(WIDTH, WIDTH))

    def fresh(self):
        return {name: self.noise() / 7 for name in self.names}

    def update(self, name):
        weight, group = self.weights[name], self.group
        state = self.states.setdefault(name, {"step": 0, "exp_avg": 0.0, "exp_avg_sq": 0.0})
        pull = np.tanh(weight - self.targets[name])
        g = (pull + self.noise()) * self.gradient_scale * (name not in self.no_gradient)
        state["step"] += 1
        state["exp_avg"] = 0.9 * state["exp_avg"] + 0.1 * g
        state["exp_avg_sq"] = 0.95 * state["exp_avg_sq"] + 0.05 * g * g
        m = state["exp_avg"] / (1 - 0.9 ** state["step"])
        v = state["exp_avg_sq"] / (1 - 0.95 ** state["step"])
        weight -= group["lr"] * (m / (np.sqrt(v) + group["eps"]) + group["weight_decay"] * weight)

    def checkpoint(self):
        states = {
            self.names.index(name): {
                key: value if key == "step" else np.float32(value) for key, value in state.items()
            }
            for name, state in self.states.items()
        }
        group = self.group | {"params": list(range(len(self.names))), "param_names": self.names}
        return {
            "step": self.step,
            "model": {name: np.float32(weight) for name, weight in self.weights.items()},
            "optimizer": {"state": states, "param_groups": [group]},
        }


def adam_run(fault=None, start=200, every=50, stop=400, seed=0, names=NAMES):
    """Return the checkpoints by step. `fault` acts before each step after `start`."""
    training, saved = Training(seed, names), {}
    while training.step < stop:
        if fault and training.step >= start:
            fault(training)
        for name in names:
            if name not in training.frozen and not training.skips:
                training.update(name)
        training.step += 1
        if training.step % every == 0:
            saved[training.step] = training.checkpoint()
    return saved


def setting(**values):
    return lambda training: training.group.update(values)


def attribute(**values):
    return lambda training: vars(training).update(values)


def at_step(step, action):
    return lambda training: action(training) if training.step == step else None
