"""A layer that kfac wrote is replaced as a whole, and the rest of the file is accounted for."""

import h5py
import numpy as np
import pytest

from tests.support import ROOT, gram, load_h5, noise, save, save_h5

STEP = ROOT / "sample_data/walkthrough/step.h5"


@pytest.fixture(autouse=True)
def earlier(kfac):
    save(x=noise(9, 2, 4), g=noise(9, 2, 3), x2=noise(9, 2, 4, seed=1))
    for layer in ("fc", "fc/inner", "head"):
        assert kfac(f"factors x.npy g.npy --ekfac -o ref.h5:{layer}").code == 0


def names(layer):
    held = (name.rpartition("/") for name in load_h5("ref.h5"))
    return {key for group, _, key in held if group == layer}


def test_new_factors_take_the_old_eigenvectors_with_them(kfac):
    result = kfac("factors x2.npy g.npy -o ref.h5:fc --force")
    assert (names("fc"), len(names("head")), len(names("fc/inner"))) == ({"A", "G"}, 5, 5)
    assert "removed fc/QA, fc/QG, fc/corrected_eigenvalues" in result.err
    assert "also holds fc/inner/A" in result.err
    assert "from an earlier run" in result.err
    assert kfac("check ref.h5").code == 0


@pytest.mark.parametrize("command", ["regularize new.h5 --damping 1", "matrix ema new.h5 new.h5"])
def test_so_do_other_commands(kfac, command):
    save_h5("new.h5", {"fc/A": gram(4, seed=5), "fc/G": gram(3, seed=6)})
    decay = "--decay 0.5" if "ema" in command else ""
    assert kfac(f"{command} {decay} -o ref.h5 --force").code == 0
    assert names("fc") == {"A", "G"}


def test_a_recording_s_layers(kfac):
    kfac("factors --ekfac -o ref.h5", STEP)
    result = kfac("factors --select fc2 -o ref.h5 --force", STEP)
    assert (names("fc2"), len(names("conv1"))) == ({"A", "G"}, 5)
    assert "also holds conv1/A" in result.err


def test_the_user_s_own_arrays_stay(kfac):
    with h5py.File("ref.h5", "a") as file:
        file["fc/inverse_A"], file["fc/weight"] = np.eye(4), noise(3, 4)
    result = kfac("factors x2.npy g.npy -o ref.h5:fc --force")
    assert names("fc") == {"A", "G", "inverse_A", "weight"}
    assert "the new factors leave fc/inverse_A in ref.h5 out of date." in result.err


def test_nothing_is_removed_without_force(kfac):
    with h5py.File("ref.h5", "a") as file:
        del file["fc/A"], file["fc/G"]
    assert kfac("factors x2.npy g.npy -o ref.h5:fc").refused("fc/QA", "--force")
    assert len(names("fc")) == 3


@pytest.mark.parametrize("command", ["regularize ref.h5 --damping 1", "matrix ema ref.h5 ref.h5"])
def test_a_layer_that_is_changed_in_place_keeps_its_derived_arrays(kfac, command):
    decay = "--decay 0.5" if "ema" in command else ""
    result = kfac(f"{command} {decay} -o ref.h5 --force")
    assert len(names("fc")) == 5
    assert result.err.count("out of date") == 1


def test_eigenvalues_do_not_take_the_place_of_their_factors(kfac):
    assert kfac("spectrum ref.h5 -o ref.h5 --force").refused("also an input", "fc/A")
    assert kfac("spectrum ref.h5 -o ref.h5:spectra").code == 0
    assert load_h5("ref.h5")["fc/A"].shape == (4, 4)
