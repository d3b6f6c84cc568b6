import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kfac_cli.model import views
from kfac_cli.model.arrays import InMemory
from tests.support import DATA, gram, save_checkpoint, save_h5, tensor

EXPECTED = json.loads((DATA / "expected.json").read_text())
EYE = tensor(np.eye(2))


@pytest.mark.parametrize("source", EXPECTED)
def test_real_dumps(kfac, source):
    result = kfac("condition --json", DATA / source)
    assert (result.code, set(result.named)) == (0, set(EXPECTED[source]))
    assert "layout" in result.err
    for name, row in result.named.items():
        expected = EXPECTED[source][name]
        assert (row["size"], row["dtype"]) == (expected["size"], expected["dtype"])
        assert (row["status"] == "non-finite") == bool(expected["non_finite"])
        for key in () if expected["non_finite"] else ("min_eigenvalue", "max_eigenvalue"):
            assert row[key] == pytest.approx(expected[key], abs=1e-9 * expected["max_eigenvalue"])
    assert kfac("check", DATA / source).code == ("overflow" in source)


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        ({"steps": 1, "layers": {"a.0": {"A": EYE, "G": None}}}, ["a.0/A"]),
        ({"input_covariances": {"x": EYE}, "gradient_covariances": {"x": EYE}}, ["x/A", "x/G"]),
        ({"steps": 1, "layers": {"": {"A": EYE}}}, ["A"]),
        ({"input_covariances": {"": EYE}, "gradient_covariances": {"": EYE}}, ["A", "G"]),
        ({"H": [[EYE, EYE], [EYE]]}, ["0/A", "0/G", "1/G"]),
        ({"state": {3: {"GG": [[], EYE], "Q": [[], EYE]}}}, ["run/0/state/3/GG/1"]),
        (
            {"shampoo": {"factor_matrices": {0: tensor([1, 0, 1])}}},
            ["run/0/shampoo/factor_matrices/0"],
        ),
    ],
)
def test_layouts_are_found_when_nested(kfac, tree, names):
    save_checkpoint("c.pt", {"model": {"w": EYE}, "run": [tree]})
    assert kfac("condition c.pt --field name").out.split() == names
    assert kfac("condition c.pt:run --field name").out.split() == names
    assert kfac("condition c.pt:model --field name").out == "model/w\n"


def test_shampoos_flattened_state(kfac):
    keys = [json.dumps(["block_0", "shampoo", f"{x}factor_matrices", 0]) for x in ("", "inv_")]
    save_checkpoint("c.pt", {"state": {"fc": dict.fromkeys(keys, EYE)}})
    assert kfac("condition c.pt --field name").out == f"state/fc/{keys[0]}\n"


def test_two_optimisers_and_a_bad_weight(kfac):
    state = {"damping": 0.1, "layers": {"fc": {"A": EYE}}}
    save_checkpoint("c.pt", {"d": state, "g": state, "w": tensor([np.nan]), "fine": tensor([1])})
    result = kfac("check c.pt --json")
    assert list(result.named) == ["d/fc/A", "g/fc/A", "w"]
    assert set(result.findings) == {("non-finite", "w")}


def test_lookalikes_are_left_alone(kfac):
    save_h5("f.h5", {"layers/fc/A": np.eye(2), "damping": 0.1})
    save_checkpoint("c.pt", {"layers": {"fc": {"A": EYE}}})
    assert kfac("condition f.h5 c.pt --field name").out.split() == ["layers/fc/A"] * 2


def test_raw_shows_the_sums(kfac):
    dump = DATA / "kronfluence/factors_onebatch"
    raw = kfac("inspect --raw --field trace", f"{dump}:activation_covariance/conv1").out
    assert float(raw) == pytest.approx(
        4096 * float(kfac("inspect --field trace", f"{dump}:conv1/A").out)
    )


def test_dumps_inside_a_folder(kfac):
    shutil.copytree(DATA / "kronfluence/factors_onebatch", "d/run")
    shutil.copy(DATA / "kfac-pytorch/kfac_step400.pt", "d/k.pt")
    np.save("d/m.npy", np.eye(2))
    names = kfac("condition d --field name").out.split()
    assert (len(names), names[0], names[8], names[9]) == (17, "k/conv1/A", "m", "run/conv1/A")
    assert ("flat", "k/fc1") in kfac("check d --json").findings


@pytest.mark.parametrize(
    ("dump", "file", "cause"),
    [
        ("bergson/ekfac_2ranks", "activation_sharded/shard_0.safetensors", "shard_0"),
        ("bergson/ekfac_2ranks", "gradient_sharded/shard_1.safetensors", "shard_1"),
        ("bergson/ekfac_2ranks", "*/shard_1.safetensors", "shard_1"),
        ("bergson/ekfac_2ranks", "total_processed.pt", "total_processed.pt"),
        ("kronfluence/factors_bf16", "num_gradient_covariance_processed.safetensors", "count"),
        ("kronfluence/factors_bf16", "gradient_covariance.safetensors", "gradient_covariance"),
    ],
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_missing_shard_or_count_is_an_error(kfac, dump, file, cause, damage):
    shutil.copytree(DATA / dump, "d")
    for path in Path("d").glob(file):
        damage(path)
    assert kfac("condition d").refused(cause)
    assert kfac("check d").refused(cause)
    layer = "conv1" if "kronfluence" in dump else "layers.0.attention.dense"
    assert kfac(f"check d:{layer}").refused(cause)
    assert kfac(f"check d --select {layer}*").refused(cause)


def test_eigenvectors_are_not_factors(kfac):
    for command in ("condition", "spectrum", "regularize --damping 1"):
        assert kfac(command, DATA / "curvlinops/ekfac.pt").refused("curvlinops", "--raw")


def test_any_box_of_a_packed_triangle(monkeypatch):
    monkeypatch.setattr(views, "ROWS", 2)
    matrix = gram(9)
    unpacked = views.Triangle(InMemory(matrix[np.triu_indices(9)]), 9)
    for box in itertools.product([slice(0, 9), slice(0, 3), slice(2, 7), slice(8, 9)], repeat=2):
        assert_array_equal(unpacked.read(box), matrix[box])
