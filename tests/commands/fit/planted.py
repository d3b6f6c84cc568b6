"""Random layers, and updates made from them by plain formulas."""

from typing import NamedTuple

import numpy as np
import pytest

import kfac_cli


class Layer(NamedTuple):
    grad: np.ndarray
    a: np.ndarray
    g: np.ndarray


def random_layer(seed, outputs=7, inputs=10, samples=60, span=10.0):
    """Features whose sizes differ by `span`. Under `inputs` samples, A is rank-deficient."""
    rng = np.random.default_rng(seed)

    def draw(width):
        mixing = np.linalg.qr(rng.standard_normal((width, width)))[0]
        return rng.standard_normal((samples, width)) * np.geomspace(1, 1 / span, width) @ mixing

    x, y = 2 * draw(inputs), draw(outputs) / 2
    grad = y.T @ x / samples + 0.01 * rng.standard_normal((outputs, inputs))
    return Layer(grad, x.T @ x / samples, y.T @ y / samples)


def shifts(layer, mode, damping):
    if mode == "pi":
        pi = np.sqrt(np.diag(layer.a).mean() / np.diag(layer.g).mean())
        return pi * damping**0.5, damping**0.5 / pi, 0
    return {
        "factor": (damping, damping, 0),
        "exact": (0, 0, damping),
        "separate": (damping, damping / 3, 0),
    }[mode]


def update_of(layer, mode, damping, exponent=-1.0, scale=1.0):
    """Worked out in the layer's own type."""
    on_a, on_g, on_both = map(float, shifts(layer, mode, damping))
    (a, qa), (g, qg) = np.linalg.eigh(layer.a), np.linalg.eigh(layer.g)
    damped = np.outer(g.clip(0) + on_g, a.clip(0) + on_a) + on_both
    return scale * qg @ (qg.T @ layer.grad @ qa * damped**exponent) @ qa.T


def as_bfloat16(values):
    """Rounded to the nearest, and widened to float32."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x8000) & 0xFFFF0000).view(np.float32)


def near(values, rel=1e-6):
    return tuple(x if isinstance(x, str | None) else pytest.approx(x, rel=rel) for x in values)


def fit(layer, update, **options):
    return kfac_cli.fit_update(layer.grad, update, layer.a, layer.g, **options).rows[0]
