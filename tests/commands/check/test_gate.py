"""A pass covers all that was read, and says what was not."""

import json
import os
import pickle
import re
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import safetensors.numpy

import kfac_cli as k
from kfac_cli.numerics.solvers import dense, extremes
from kfac_cli.sources.formats.binary import strided
from tests.support import (
    DATA,
    gram,
    noise,
    save,
    save_checkpoint,
    save_h5,
    save_msgpack,
    save_orbax,
    tensor,
    with_spectrum,
)

INF = np.inf


def save_pt(path, arrays):
    save_checkpoint(path, {name: tensor(values) for name, values in arrays.items()})


def save_twice(path, arrays):
    halves = []
    for part in (list(arrays)[::2], list(arrays)[1::2]):
        save_pt(path, {name: arrays[name] for name in part})
        halves.append(Path(path).read_bytes())
    Path(path).write_bytes(b"".join(halves))


def save_folder(path, arrays):
    for name, values in arrays.items():
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path(path, f"{name}.npy"), values)


def save_sharded(path, arrays):
    os.mkdir(path)
    files = {name: f"{i % 2}.safetensors" for i, name in enumerate(arrays)}
    for file in set(files.values()):
        safetensors.numpy.save_file(
            {n: arrays[n] for n in files if files[n] == file}, Path(path, file)
        )
    Path(path, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def save_appended(path, arrays):
    with open(path, "wb") as file:
        for values in arrays.values():
            np.save(file, values)


def save_distributed(path, arrays):
    import torch
    from torch.distributed import checkpoint

    checkpoint.save(
        {n: torch.tensor(x) for n, x in arrays.items()}, checkpoint_id=path, no_dist=True
    )


WRITERS = {
    "npy": save_appended,
    "npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "h5": save_h5,
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
    "pt": save_pt,
    "twice": save_twice,
    "pkl": lambda path, arrays: Path(path).write_bytes(pickle.dumps(arrays)),
    "msgpack": save_msgpack,
    "orbax": save_orbax,
    "folder": save_folder,
    "sharded": save_sharded,
}
# Names that layouts and the rules for constants look for, with shapes that suit them.
SHAPES = {
    "layers/fc/A": (3, 3),
    "layers/fc/G": (2, 2),
    "steps": (),
    "state/0/GG/0": (3, 3),
    "state/0/exp_avg": (3, 2),
    "model/fc.weight": (3, 3),
    "model/one.weight": (1, 1),
    "model/attn_mask": (4, 4),
    "callbacks/kth_value": (),
    "scale": (3, 1, 1),
    "stack": (2, 3, 3),
    "v": (5,),
}


def random_source(rng):
    names = ["layers/fc/A", *rng.choice(list(SHAPES)[1:], 6, replace=False)]
    shapes = {str(name): SHAPES[name] for name in names}
    arrays = {
        n: np.eye(s[-1]) * np.ones(s) if len(s) > 1 and s[-1] == s[-2] else np.ones(s)
        for n, s in shapes.items()
    }
    return {name: values.astype(np.float32) for name, values in arrays.items()}


def assert_no_nan_passes(kfac, kind, write):
    rng = np.random.default_rng(0)
    for trial in range(15):
        arrays = random_source(rng)
        write(f"good{trial}.{kind}", arrays)
        assert kfac("check", f"good{trial}.{kind}").code == 0
        victim = arrays[rng.choice(list(arrays))]
        victim.flat[rng.integers(victim.size)] = np.nan
        write(f"bad{trial}.{kind}", arrays)
        assert kfac("check", f"bad{trial}.{kind}").code in (1, 2)


@pytest.mark.parametrize("kind", WRITERS)
def test_one_nan_anywhere_never_passes(kfac, kind):
    assert_no_nan_passes(kfac, kind, WRITERS[kind])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_nan_in_a_distributed_checkpoint_never_passes(kfac, torch):
    assert_no_nan_passes(kfac, "dcp", save_distributed)


def assert_all_accounted_for(source):
    # inspect lists a library's derived arrays twice: by kfac's name and by the stored one.
    stored = r"(activation|gradient)_eigen|(num_)?lambda_|eigen_activation"
    names = {row["name"] for row in k.inspect(source).rows if not re.match(stored, row["name"])}
    for result in (
        k.check(source),
        k.condition(source),
        k.spectrum(source),
        k.compare(source, source),
    ):
        rows = {row["name"] for row in result.rows}
        skipped = {x["name"] for x in result.skipped} - {None}
        stacks = {name.rpartition("/")[0] for name in rows}
        assert (names - rows - stacks, rows & skipped) == (skipped, set())


@pytest.mark.parametrize("kind", WRITERS)
def test_every_array_is_judged_or_skipped(kfac, kind):
    rng = np.random.default_rng(1)
    for trial in range(6):
        WRITERS[kind](f"{trial}.{kind}", random_source(rng))
        assert_all_accounted_for(f"{trial}.{kind}")


@pytest.mark.parametrize("dump", json.loads((DATA / "expected.json").read_text()))
def test_every_array_of_a_real_dump_is_judged_or_skipped(dump):
    assert_all_accounted_for(DATA / dump)


def test_skipped_is_counted_listed_and_follows_the_selection(kfac):
    os.mkdir("d")
    save_h5("d/f.h5", {"A": np.eye(2), "v": np.ones(3), "note": "text"})
    Path("d/log.txt").write_text("text")
    skipped = kfac("condition d missing --json").json["skipped"]
    assert [(x["source"], x["name"]) for x in skipped] == [
        ("d", "f/note"),
        ("d", "f/v"),
        ("d/log.txt", None),
        ("missing", None),
    ]
    assert kfac("condition d").out.endswith("Skipped 3.\n")
    assert "d:f/v: it is not a factor" in kfac("condition d --show-skipped").out
    assert kfac("condition d --select f/A --json").json["skipped"] == []


@pytest.mark.parametrize("flags", ["", "--strict"])
def test_judging_nothing_is_not_a_pass(kfac, flags):
    save_h5("f.h5", {"w": noise(9, 9), "v": np.ones(3)})
    result = kfac(f"check f.h5 {flags}")
    assert result.refused("no factor to judge", "--allow-empty")
    assert "Nothing was checked" in result.out
    assert "Passed" not in result.out
    assert not k.check("f.h5").passed


def test_weights_alone_can_be_searched_for_nan(kfac):
    save_h5("sound.h5", {"fc.weight": noise(3, 4)})
    save_h5("nan.h5", {"fc.weight": np.full((3, 4), np.nan)})
    Path("c.toml").write_text("[tool.kfac]\nallow-empty = true")
    assert kfac("check sound.h5 --allow-empty --strict").code == 0
    assert kfac("check sound.h5 --config c.toml").code == 0
    assert kfac("check sound.h5 --config c.toml --no-allow-empty").code == 2
    assert k.check("sound.h5", allow_empty=True).passed
    assert kfac("check nan.h5").code == 1
    assert kfac("check nan.h5 --allow-empty").code == 1


def test_a_source_with_no_array_never_passes(kfac):
    np.savez("empty.npz")
    assert kfac("check empty.npz --allow-empty").refused("no arrays")


@pytest.mark.parametrize(
    "line",
    ["v.npy", "v.npy --strict", "m.npy", "z.npy", "z.npy --strict", "no.npy", "m.npy --config no"],
)
def test_junit_is_red_exactly_when_the_exit_code_is(kfac, line):
    save(v=np.ones(3), m=np.eye(2), z=np.diag([1.0, 0]))
    result = kfac(f"check {line} --format junit")
    tree = ElementTree.fromstring(result.out)
    red = len([*tree.iter("failure"), *tree.iter("error")])
    assert (
        bool(red) == bool(result.code) == ("::error" in kfac(f"check {line} --format github").out)
    )
    assert red == int(tree.get("failures")) + int(tree.get("errors"))


def test_an_annotation_points_at_the_file(kfac):
    save_h5("f.h5", {"fc/A": np.zeros((2, 2))})
    assert kfac("check f.h5:fc --format github").out.startswith("::error file=f.h5,")


@pytest.mark.parametrize("skew", [1e-9, 1e-5, 0.1])
def test_a_nearly_symmetric_matrix_shows_its_negative_eigenvalue(kfac, skew):
    save(bad=[[1, skew], [0, -1]], good=[[1, skew], [0, 1]])
    result = kfac("condition bad.npy --max-condition 10 --json")
    assert (result.code, result.row["status"]) == (1, "indefinite")
    assert kfac("condition bad.npy --max-condition 10 --damping 2").code == 0
    assert kfac("condition good.npy --max-condition 10").code == 0


@pytest.mark.parametrize("hidden", [0.5, 2.5, 300])
def test_an_eigenvector_that_the_start_misses_is_found(monkeypatch, hidden):
    monkeypatch.setattr(dense, "WIDE", 8)
    monkeypatch.setattr(extremes, "random_start", lambda n, seed: np.r_[0.0, noise(n - 1)])
    matrix = np.pad(with_spectrum(np.linspace(1, 2, 99)), (1, 0))
    matrix[0, 0] = hidden
    assert k.condition_number_svd_approx(matrix) == pytest.approx(np.linalg.cond(matrix))


def test_integers_are_compared_exactly(kfac):
    save(odd=[2**53 + 1], even=[2**53], real=[2.0**53], top=np.uint64([2**64 - 1]), less=[-1])
    for pair in ("odd.npy real.npy", "odd.npy even.npy", "even.npy odd.npy --up-to-scale"):
        row = kfac(f"compare {pair} --atol 0 --json").row
        assert (row["status"], row["max_abs_error"]) == ("different", 1)
        assert row["hint"] != "scaled"
    assert kfac("compare even.npy real.npy --atol 0").code == 0
    assert kfac("compare top.npy less.npy --field max_abs_error").out == f"{2.0**64}\n"


CAUSAL = np.triu(np.full((4, 4), -INF), 1)


@pytest.mark.parametrize(
    ("tree", "code"),
    [
        ({"callbacks": {"Checkpoint": {"kth_value": INF}}}, 0),
        ({"best_loss": INF, "patience": -INF}, 0),
        ({"model": {"attn.bias": CAUSAL}}, 0),
        ({"model": {"alibi": CAUSAL[None] - np.arange(4)}}, 0),
        ({"model": {"padding_mask": [0, -INF]}}, 0),
        ({"model": {"observer.min_val": INF}}, 0),
        ({"callbacks": {"kth_value": np.nan}}, 1),
        ({"model": {"attn_mask": CAUSAL * np.nan}}, 1),
        ({"model": {"fc.weight": CAUSAL}}, 1),
        ({"model": {"mask_head.weight": [1, INF]}}, 1),
        ({"model": {"fc.bias": [0, -INF]}}, 1),
        ({"model": {"logit_scale": INF}}, 1),
        ({"fc.weight": [1, 2], "temperature": INF}, 1),
        ({"optimizer": {"state": {0: {"exp_avg": CAUSAL, "step": 1}}}}, 1),
        ({"optimizer": {"state": {0: {"d": INF}}}}, 1),
        ({"loss": INF}, 1),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"steps": 1}])
def test_only_a_constant_may_be_infinite(kfac, tree, code, layout):
    def tensors(node):
        return (
            {key: tensors(x) for key, x in node.items()} if isinstance(node, dict) else tensor(node)
        )

    save_checkpoint("c.pt", tensors(tree | {"layers": {"fc": {"A": np.eye(2)}}}) | layout)
    assert kfac("check c.pt").code == code


@pytest.mark.parametrize("weight", [[[-0.5]], [[1, 0.1], [0.2, -1]], np.zeros((3, 3))])
def test_a_weight_that_happens_to_be_symmetric_is_no_factor(kfac, weight):
    save_h5("f.h5", {"1.weight": weight, "m": np.eye(2)})
    assert kfac("check f.h5").code == 0
    assert kfac("check f.h5:1.weight").code == 1
    assert kfac("regularize f.h5 --damping 1 --field name").out == "m\n"


def test_a_1x1_among_factors_is_one(kfac):
    save_h5("factors.h5", {"in": np.eye(2), "out": [[-1.0]]})
    save_h5("weights.h5", {"in": np.ones((2, 3)), "out": [[-1.0]]})
    assert (kfac("check factors.h5").code, kfac("check weights.h5").code) == (1, 2)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("max-condition = 2\n[tool.kfac]", "under [tool.kfac]"),
        ("[tool.kfac]\n[[overrides]]\nselect = 'm'", "[[tool.kfac.overrides]]"),
        ("[tool.kfac]\n[[tool.overrides]]\nselect = 'm'", "[[tool.kfac.overrides]]"),
        ("[tool.kfac]\n[[kfac.overrides]]\nselect = 'm'", "[[tool.kfac.overrides]]"),
        ("[tool.kfac]\n[tool.kfac-cli]\nstrict = true", "under [tool.kfac]"),
        ("[tool.kfac]\n[project]\nmax-condition = 2", "under [tool.kfac]"),
        (
            "[tool.kfac]\n[tool.mypy]\nstrict = true\n[[tool.mypy.overrides]]\n[train]\ndamping "
            "= 1",
            "",
        ),
    ],
)
def test_a_setting_in_the_wrong_table(kfac, text, word):
    save(m=np.diag([1.0, 9]))
    Path("c.toml").write_text(text)
    result = kfac("check m.npy --config c.toml")
    assert result.refused(word) if word else result.code == 0


@pytest.mark.parametrize("path", ["m.npy", "m.h5"])
def test_a_file_rewritten_during_a_read_is_said_to_have_changed(kfac, monkeypatch, path):
    save(m=gram(4))
    save_h5("m.h5", {"m": gram(4)})
    fill, before = strided._fill, os.stat(path)

    def rewriting(*arguments):
        Path(path).write_bytes(Path(path).read_bytes()[:-8] + bytes(8))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        fill(*arguments)

    while os.stat(path).st_ctime_ns == (Path("tick").touch() or os.stat("tick").st_ctime_ns):
        pass
    monkeypatch.setattr(strided, "_fill", rewriting)
    assert kfac("condition", path).refused("changed")


def test_a_worker_reads_a_rewritten_file_anew(kfac, cluster):
    for largest in range(2, 8):
        with h5py.File("f.h5", "a") as file:
            file.require_dataset("m", (2, 2), "f8", chunks=(1, 2))[:] = np.diag([1, largest])
        line = "condition f.h5 --field condition --scheduler"
        assert float(kfac(line, cluster.scheduler_address).out) == largest
