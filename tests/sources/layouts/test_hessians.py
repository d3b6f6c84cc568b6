"""A symmetric matrix outside a model's state is a factor, whatever its name."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import kfac_cli as k
from tests.support import gram, noise, save_h5, with_spectrum

INDEFINITE = with_spectrum([-1.0, *range(1, 12)])
BIASES = {"a.bias": noise(12), "b.bias": noise(12)}


def errors(source):
    findings = k.check(source, allow_empty=True).findings
    return {(f.rule, f.name) for f in findings if f.severity == "error"}


@pytest.mark.parametrize(
    "form",
    ["{}.weight", "model.layers.0.{}.weight", "layers/{}/weight", "{}/kernel", "{}.mask_head"],
)
def test_hessians_under_their_weights_names(kfac, form):
    bad, good = form.format("q_proj"), form.format("k_proj")
    save_file({bad: INDEFINITE, good: gram(12), "count": np.ones(1)}, "dump.safetensors")
    assert errors("dump.safetensors") == {("indefinite", bad)}
    assert set(k.load("dump.safetensors")) == {bad, good}
    assert kfac("regularize dump.safetensors --min-eigenvalue 0.1 -o fixed.h5").code == 0
    assert kfac("check fixed.h5 --strict").code == 0


def test_hessians_beside_the_model_that_they_are_of():
    model = {"q.weight": INDEFINITE, "k.weight": noise(12, 12), "k.bias": noise(12)}
    saved = {"model": model, "stats": {"q.weight": INDEFINITE}}
    assert errors(saved) == {("indefinite", "stats/q.weight")}
    assert errors(model | {"hessian.q.weight": INDEFINITE}) == {("indefinite", "hessian.q.weight")}


@pytest.mark.parametrize(
    "state",
    [
        {"model": {"a.weight": INDEFINITE, "b.weight": INDEFINITE}},
        {"a.weight": INDEFINITE, "a.bias": noise(12)},
        {"a": {"weight": INDEFINITE}, "b": {"weight": noise(3, 12)}},
        {"a.weight": INDEFINITE, "b.weight": noise(12, 12)},
        {"a.weight": np.eye(12) + 1e-3 * noise(12, 12), "b.weight": -np.eye(12)},
        {"attn_mask": 1 - np.eye(12), "pad_mask": 1 - np.eye(12)},
    ],
)
def test_a_model_s_own_arrays_are_no_factors(state):
    assert not errors(state | {"fc": {"A": gram(3), "G": gram(2)}})


def test_other_faults_among_hessians():
    skewed = gram(12) + 1e-2 * noise(12, 12)
    saved = {"a.weight": gram(12), "b.weight": np.zeros((12, 12)), "c.weight": skewed}
    assert errors(saved) == {("zero", "b.weight"), ("asymmetric", "c.weight")}


def test_diagonal_hessians_and_one_wrong_entry_make_no_model():
    norms = {"ln1.weight": np.ones(12), "ln2.weight": np.ones(12)}
    assert errors(norms | {"q.weight": INDEFINITE}) == {("indefinite", "q.weight")}
    damaged = gram(12)
    damaged[0, 1] += 1
    saved = {"q.weight": INDEFINITE, "k.weight": damaged}
    assert errors(saved) == {("indefinite", "q.weight"), ("asymmetric", "k.weight")}


def test_a_wide_hessian_whose_first_features_are_dead_and_a_stack(kfac):
    wide = np.zeros((312, 312))
    wide[300:, 300:] = INDEFINITE
    save_h5("f.h5", {"q.weight": wide, "experts.weight": [gram(12), INDEFINITE]})
    assert errors("f.h5") == {("indefinite", "q.weight"), ("indefinite", "experts.weight/1")}


def weight_notes(source):
    notes = k.check(source, allow_empty=True).messages("note")
    return [note for note in notes if "symmetric" in note]


def test_a_symmetric_matrix_that_is_taken_for_a_weight_is_named_with_a_way_to_judge_it(kfac):
    model = {"q.weight": INDEFINITE, "k.weight": noise(12, 12), "v.weight": np.eye(12)}
    save_h5("f.h5", {f"model/{name}": array for name, array in model.items()} | {"m": gram(3)})
    (note,) = weight_notes("f.h5")
    assert "model/q.weight is symmetric" in note
    assert "k.weight" not in note
    assert "v.weight" not in note

    run = kfac("check f.h5")
    assert run.code == 0
    assert "model/q.weight is symmetric" in run.out + run.err

    advised = note.rpartition("as in ")[2].removesuffix(".")
    assert errors(advised) == {("indefinite", "model/q.weight")}
    assert not weight_notes(advised)


def test_one_note_names_all_symmetric_weights_of_an_object():
    (note,) = weight_notes({"a.weight": INDEFINITE, "b.weight": gram(12)} | BIASES)
    assert "a.weight, b.weight are symmetric" in note
    assert note.endswith("give it as a source of its own.")


def test_there_is_no_note_on_ordinary_weights_or_on_hessians_that_are_judged():
    assert not weight_notes({"a.weight": noise(12, 12), "b.weight": np.zeros((12, 12))} | BIASES)
    assert not weight_notes({"a.weight": INDEFINITE, "b.weight": gram(12)})
