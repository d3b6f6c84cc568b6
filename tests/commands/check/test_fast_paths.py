"""Each fast path against the plain one."""

import os
import re

import numpy as np
import pytest

import kfac_cli
from kfac_cli import machine
from kfac_cli.commands.check import factors as check_cases
from kfac_cli.measuring import jobs as measuring
from kfac_cli.model.arrays import InMemory
from kfac_cli.model.damping import Damping
from kfac_cli.numerics import fingerprint as fingerprints
from kfac_cli.numerics import survey
from kfac_cli.numerics.spectra.measure import measure
from kfac_cli.runtime import workers
from kfac_cli.samples import lags
from kfac_cli.text import natural
from tests.support import DATA, gram, loop_patches, noise, relative, with_spectrum


def factor(rng, n):
    """Sound or sick, and often within a few noise floors of the line between."""
    values = np.geomspace(1, 10 ** -rng.choice([0.01, 0.05, 1, 4, 9]), n)
    if rng.random() < 0.5:
        values[-rng.integers(1, n) :] = rng.choice([0, 1, -1]) * 10 ** rng.uniform(-7.5, -4.5)
    matrix = with_spectrum(values * 10 ** rng.uniform(-5, 2), rng.integers(1000))
    kind = rng.integers(20)
    if kind == 0:
        matrix[0, 1] = rng.choice([np.nan, np.inf, 1.0])
    elif kind == 1:
        matrix[: rng.choice([1, n])] = matrix[:, :1] = 0
    return matrix.astype(rng.choice(["float32", "float32", "float64", "float16"]))


def layers(seed, number, widths):
    rng = np.random.default_rng(seed)
    return {f"l{i}": {x: factor(rng, rng.choice(widths)) for x in "AG"} for i in range(number)}


def verdicts(result):
    return [(row["name"], row["status"], row["rules"]) for row in result.rows]


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
@pytest.mark.parametrize("given", [{"damping": 1e-3}, {"damping": 1e-7}, {"relative_damping": 0.1}])
def test_bounds_give_the_findings_of_the_eigenvalues(monkeypatch, mode, given):
    held = layers(0, 120, [6, 20])
    plain = kfac_cli.check(held, damping_mode=mode, **given)
    monkeypatch.setattr(check_cases, "BOUNDED_WIDTH", 10)
    monkeypatch.setattr(check_cases, "BOUNDED_WORK", 0)
    fast = kfac_cli.check(held, damping_mode=mode, **given)
    assert (fast.findings, verdicts(fast)) == (plain.findings, verdicts(plain))
    pairs = [(x["condition"], y["condition"]) for x, y in zip(fast.rows, plain.rows, strict=True)]
    assert all(x is None or x == y or np.isnan(y) for x, y in pairs)
    assert sum(x is None and y is not None for x, y in pairs) > 10
    limited = kfac_cli.check(held, damping_mode=mode, max_condition=1e300, **given)
    assert [x["condition"] is None for x in limited.rows] == [y is None for _, y in pairs]


def test_bounds_hold_the_extremes():
    rng, bounded = np.random.default_rng(1), 0
    for _ in range(300):
        found = measure(InMemory(matrix := factor(rng, 12)), Damping(1e-4), bounds=True)
        if found.inner:
            low, *_, high = np.linalg.eigvalsh(np.float64(matrix) / 2 + np.float64(matrix).T / 2)
            assert found.extremes[0] <= low <= found.inner[0]
            assert found.inner[1] <= high <= found.extremes[1] * (1 + 1e-14)
            bounded += 1
    assert bounded > 100


@pytest.mark.parametrize(
    "given", [{}, {"damping": 1e-5}, {"damping": 1e-3, "precision": "bfloat16"}]
)
def test_narrow_factors_in_bulk_give_what_they_do_one_by_one(monkeypatch, given):
    held = layers(2, 150, [3, 8])
    plain = kfac_cli.check(held, **given)
    monkeypatch.setattr(measuring, "TOGETHER", 16)
    fast = kfac_cli.check(held, **given)
    assert (fast.findings, verdicts(fast)) == (plain.findings, verdicts(plain))


def test_reading_on_threads_changes_nothing(kfac, monkeypatch):
    lines = [(x, DATA / "soap/optimizer.pt", "--json") for x in ("check", "inspect")]
    plain = [kfac(*line).json for line in lines]
    monkeypatch.setattr(measuring, "LARGE", 0)
    assert [kfac(*line).json for line in lines] == plain


def test_one_entry_of_asymmetry_is_seen_in_any_tile(monkeypatch):
    monkeypatch.setattr(survey, "TILE", 4)
    for i, j in zip(*np.nonzero(1 - np.eye(10)), strict=True):
        m = gram(10)
        m[i, j] += 0.5
        expected = pytest.approx(np.linalg.norm(m - m.T) / np.linalg.norm(m))
        assert survey.survey(InMemory(m)).asymmetry == expected
        assert measure(InMemory(m)).profile.asymmetry == expected


@pytest.mark.parametrize("unpacked", [16**2 * 37, 10**6])
def test_lag_sums_in_pieces_are_the_patches_sums(monkeypatch, unpacked):
    monkeypatch.setattr(lags, "UNPACKED", unpacked)
    x = noise(3, 16, 23, 31)
    rows = loop_patches(x, (3, 3), (1, 1), (1, 1), (1, 1)).reshape(-1, 144)
    a, _ = kfac_cli.kronecker_factors(x, x[:, :2], kernel=3, padding=1)
    assert relative(a, rows.T @ rows / len(rows)) < 1e-14


def test_a_gist_of_several_chunks_has_the_norm_and_the_change():
    old = np.float32(gram(1100, 300))
    new = old + np.float32(gram(1100, 30, seed=1)) / 10
    found = [fingerprints.fingerprint(InMemory(m), sketched=True, factor=True) for m in (new, old)]
    norms = [np.linalg.norm(np.float64(m)) for m in (new, old)]
    assert [x.frobenius for x in found] == pytest.approx(norms, rel=1e-7)
    expected = np.linalg.norm(new / norms[0] - old / norms[1])
    assert fingerprints.change(*found) == pytest.approx(expected, rel=0.07)


def test_names_sort_by_their_numbers():
    rng = np.random.default_rng(0)
    names = [
        "".join(rng.choice([*"a/._", "0", "1", "9", "10"], rng.integers(6))) for _ in range(500)
    ]

    def by_parts(name):
        return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))], name

    assert sorted(names, key=natural) == sorted(names, key=by_parts)


@pytest.mark.parametrize(
    ("idle", "threads"), [([0] * 4, 1), ([6, 0, 6, 0], 2), ([6] * 4, 4), (None, 4)]
)
def test_blas_gets_only_the_cores_that_are_free(monkeypatch, idle, threads):
    before = [f"cpu{n} 0 0 0 0 0 0 0" for n in range(5)]
    after = [f"cpu{n} {6 - x} 0 0 {x} 0 0 0" for n, x in enumerate([*(idle or []), 6])]
    looks, given, limit = (
        iter([before, after] if idle else [[], []]),
        [],
        workers.local.blas_threads,
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(machine, "_lines", lambda _: next(looks))
    monkeypatch.setattr(machine.time, "process_time", lambda: 0.0)
    monkeypatch.setattr(
        workers.local, "blas_threads", lambda n, **how: given.append(n) or limit(1, **how)
    )
    with workers.Workers(4).every_free_core(5000):
        assert given == [threads]
