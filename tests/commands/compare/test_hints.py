"""Each hint where it fires, beside a near miss, and none between independent samples."""

from pathlib import Path

import numpy as np
import pytest

import kfac_cli
from kfac_cli.commands.compare import pair
from kfac_cli.commands.compare.hints import samples as sample_hints
from kfac_cli.commands.compare.registry import HINTS
from tests.support import DATA, ROOT, gram, noise, save, save_h5, with_spectrum

CASES = DATA / "cases"
X = noise(200, 12) @ noise(12, 12, seed=1) + 1
M, A, G, W = X.T @ X / 200, gram(4), gram(3, seed=1), noise(6, 12, seed=2)
SPECTRUM = np.geomspace(0.2, 9, 12)
S, Q = with_spectrum(SPECTRUM), np.linalg.qr(noise(12, 12, seed=3))[0]
CHANNELS_LAST, SHUFFLE = np.arange(12).reshape(3, 4).T.ravel(), np.argsort(noise(12))
EXTRA = noise(9, 12, seed=4)


def hinted(actual, expected, dtype="float64", **options):
    (row,) = kfac_cli.compare(actual.astype(dtype), expected.astype(dtype), **options).rows
    assert row["status"] in ("different", "shape")
    return row["hint"], row["cause"]


FIRING = [
    ("swapped", np.kron(A, G), np.kron(G, A), "other order"),
    ("swapped", np.kron(W, A), np.kron(A, W), "other order"),
    ("damped", M + 0.01 * np.eye(12), M, "actual has 0.01 I"),
    ("damped", np.stack([M, S]), np.stack([M, S + np.eye(12)]), "expected has 1 I"),
    ("permuted", M[np.ix_(CHANNELS_LAST, CHANNELS_LAST)], M, "channels last"),
    ("permuted", np.roll(M, 1, (0, 1)), M, "bias comes first in actual"),
    ("permuted", W.T.reshape(6, 12), W, "transposed buffer"),
    ("permuted", M[np.ix_(SHUFFLE, SHUFFLE)], M, "another order."),
    ("permuted", W.reshape(6, 3, 2, 2).transpose(0, 2, 3, 1), W.reshape(6, 3, 2, 2), "order"),
    ("power", np.linalg.inv(S), S, "inverse"),
    ("power", np.linalg.inv(M), M, "inverse"),
    ("power", with_spectrum(SPECTRUM**-0.5), with_spectrum(SPECTRUM**-0.25), "off by 2"),
    ("power", with_spectrum(SPECTRUM**-0.25), S, "power -1/4"),
    ("low-rank", np.cov(X.T, bias=True), M, "actual - expected has rank 1"),
    ("low-rank", np.cov(X.T), M, "1.005 * expected has rank 1"),
    ("low-rank", X[3:].T @ X[3:] / 197, M, "rank 3"),
    ("low-rank", W + np.outer(W[:, 0], EXTRA[0]), W, "rank 1"),
    ("extra-samples", M + EXTRA.T @ EXTRA, M, "actual holds"),
    ("extra-samples", X[:120].T @ X[:120], X.T @ X, "expected holds"),
    ("rotated", Q.T @ M @ Q, M, "eigenbasis"),
    ("rotated", W @ Q, W, "eigenbasis"),
]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("hint", "actual", "expected", "words"), FIRING)
def test_a_hint_fires_and_misses_once_something_else_differs_too(
    hint, actual, expected, words, dtype
):
    found, cause = hinted(actual, expected, dtype)
    assert found == hint
    assert words in cause
    other = noise(*actual.shape, seed=9)
    other = other + other.mT if actual.shape[-1] == actual.shape[-2] else other
    assert hinted(actual + 0.2 * actual.std() * other, expected, dtype) == (None, None)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (M + np.diag(np.arange(12.0) - 3), M),
        (Q, np.linalg.qr(M)[0]),
        (with_spectrum(np.sin(SPECTRUM) + 2), S),
        (np.eye(12), S),
        (np.zeros((12, 12)), M),
        (A + gram(4, seed=5), A),
        (10 * gram(12, 5000), gram(12, 5000, seed=1)),
        (np.int64([[1000, 2], [3, 4]]), np.int64([[1001, 2], [4, 4]])),
        (np.int64([10**9 + 1]), np.int64([10**9])),
    ],
)
def test_near_misses(actual, expected):
    assert hinted(actual, expected, actual.dtype) == (None, None)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("width", [3, 4, 6, 8, 24])
def test_independent_samples_get_no_hint(dtype, width):
    rng = np.random.default_rng(width)
    for trial in range(36):
        mixing = rng.standard_normal((width, width)) * (1, 0.5, 0.1)[trial % 3] ** np.arange(width)
        rows = rng.standard_normal((2, (3, 30, 300)[trial // 3 % 3], width)) @ mixing.T
        rows = np.maximum(rows + 1, 0) if trial % 2 else rows
        a, e = (rows.mT @ rows / rows.shape[1]).astype(dtype)
        hint = kfac_cli.compare(a, e).rows[0]["hint"]
        # Where one direction is all that the type can hold, a scale really is all that differs.
        assert hint in (None, "rounding", "scaled"), trial


def test_a_stands_for_g():
    found = kfac_cli.compare({"A": G, "G": A}, {"A": A, "G": G}).rows
    assert [row["hint"] for row in found] == ["swapped", "swapped"]
    assert not any(
        row["hint"] for row in kfac_cli.compare({"A": G + 1, "G": A + 1}, {"A": A, "G": G}).rows
    )


@pytest.mark.parametrize(
    ("scale", "side", "words"),
    [
        (65536**2, "G", "65536^2: usually a loss scale"),
        (1 / 64**2, "G", "1/64^2: usually a mean loss over 64 in actual"),
        (100**2, "G", "mean loss over 100 in expected"),
        (2, "A", "hook that ran twice"),
        (64**2, "A", "4096: usually a sum"),
        (1 / 12, "G", "a sum in expected"),
        (-1, "G", "sign"),
        (1.7, "G", None),
        (1234567.3, "A", None),
    ],
)
def test_a_scale_is_given_its_usual_meaning(scale, side, words):
    expected = {"A": np.float32(A), "G": np.float32(G)}
    actual = expected | {side: np.float32(scale * expected[side])}
    (row,) = kfac_cli.compare(actual, expected, only_differences=True).rows
    assert row["hint"] == "scaled"
    assert words in row["cause"] if words else row["cause"] is None


def test_counts_are_undone_and_do_not_make_a_hint_by_themselves(kfac):
    a, g, mask = noise(20, 8, 8), noise(20, 8, 8, seed=1), np.tri(20, 8, 1) > 0
    a[~mask], g[~mask] = 0.3 * a[~mask], 0.3 * g[~mask]
    save(a=a, g=g, mask=mask, b=noise(200, 8, 8, seed=2), h=noise(200, 8, 8, seed=3))
    for name, line in {
        "all": "a.npy g.npy",
        "real": "a.npy g.npy --mask mask.npy",
        "other": "b.npy h.npy",
    }.items():
        kfac(f"factors {line} --channel-axis 2 -o {name}.h5")
    assert {row["hint"] for row in kfac("compare all.h5 real.h5 --json").rows} == {"extra-samples"}
    assert {row["hint"] for row in kfac("compare other.h5 real.h5 --json").rows} == {None}


def test_a_submatrix_decides_nothing_alone(monkeypatch):
    monkeypatch.setattr(sample_hints, "SUBMATRIX_WIDTH", 8)
    unseen = np.random.default_rng(0).permutation(12)[8:]
    change = np.zeros(12)
    change[unseen[0]] = 5
    assert hinted(M + np.diag(change), M)[0] == "low-rank"
    change[unseen[1]] = -50
    assert hinted(M + EXTRA.T @ EXTRA + np.diag(change), M)[0] is None


def test_the_costly_hints_are_left_out_of_large_arrays_and_that_is_said(kfac, monkeypatch):
    monkeypatch.setattr(pair, "MAX_WIDTH", 11)
    save_h5("a.h5", {"x": np.linalg.inv(S), "y": 2 * S})
    save_h5("e.h5", {"x": S, "y": S})
    done = kfac("compare a.h5 e.h5 --json")
    assert [row["hint"] for row in done.rows] == [None, "scaled"]
    assert "costly hints are not tried: x." in done.err


@pytest.mark.parametrize(
    ("case", "before", "line", "hints", "words"),
    [
        ("loss_scale", "", "{}/amp.pt {}/fp32.pt", {"scaled"}, "65536^2"),
        ("moment_in_old_order", "", "{}/opt.pt {}/ref.pt", {"permuted"}, "another order"),
        ("root_exponent", "", "{}/opt.pt {}/ref.pt", {"power"}, "by 2"),
        ("padding_in_g", "", "{}/batch4 {}/batch1", {"extra-samples"}, "padding"),
        ("two_libraries", "", "{}/kron {}/berg", {None}, "--rename model.= would"),
        (
            "two_libraries",
            "",
            "{}/kron {}/berg --rename model.=",
            {"bias", "extra-samples"},
            "bias",
        ),
        (
            "mean_loss",
            "factors {}/a.npy {}/g.npy --grad-scale 64 -o f.npz",
            "{}/mine.npz f.npz",
            {"scaled"},
            "1/64^2",
        ),
        (
            "memory_order",
            "precondition {}/grad.npy {}/f.npz --damping 1e-3 -o p.npy",
            "{}/mine.npy p.npy",
            {"permuted"},
            "buffer",
        ),
        (
            "kronecker_order",
            "matrix kron {}/A.npy {}/G.npy -o k.npy",
            "k.npy {}/lib.npy",
            {"swapped"},
            "column-major",
        ),
    ],
)
def test_faults_that_people_have_reported(kfac, case, before, line, hints, words):
    Path("case").symlink_to(CASES / case)
    if before:
        kfac(before.replace("{}", "case"))
    line = "compare --only-differences " + line.replace("{}", "case")
    assert {row["hint"] for row in kfac(line, "--json").rows} == hints
    assert words in " ".join(kfac(line).out.split())


def test_rename(kfac):
    save_h5("a.h5", {"net.fc1/A": A, "net.fc2/A": G, "head/A": M})
    save_h5("e.h5", {"m.fc1/A": A, "m.fc2/A": G, "head/A": M})
    save_h5("o.h5", {"x/A": A, "y/A": G, "z/A": M})
    assert "--rename net.=m. would" in kfac("compare a.h5 e.h5").out
    assert "--rename" not in kfac("compare a.h5 o.h5").out
    assert kfac("compare a.h5 e.h5 --rename net.=m.").code == 0
    assert kfac_cli.compare("a.h5", "e.h5", rename={"net.": "m."}).passed
    assert "starts with nit" in kfac("compare a.h5 e.h5 --rename nit=m").err
    assert kfac("compare a.h5 e.h5 --rename net.fc1=head").refused("both", "head/A")
    assert kfac("compare a.h5 e.h5 --rename net").refused("OLD=NEW")


def test_the_docs_list_the_hints_in_the_order_tried():
    text = (ROOT / "docs" / "troubleshooting.md").read_text()
    table = text.split("| Hint, in the order tried")[1].split("\n\n")[0]
    listed = [line.split("`")[1] for line in table.splitlines() if line.startswith("| `")]
    assert listed == [hint.name for hint in HINTS]


@pytest.mark.parametrize("hint", HINTS, ids=lambda hint: hint.name)
def test_a_hint_explains_itself_in_full(hint):
    assert all(hint.explanation())


def test_only_an_option_that_is_annotated_so_takes_a_mapping():
    with pytest.raises(kfac_cli.InvalidParameterError, match="one or more strings"):
        kfac_cli.compare(np.eye(2), np.eye(2), select={"a": "b"})
