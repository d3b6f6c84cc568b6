"""A plain file's factors pair by name, and the counts beside them account for their faults."""

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import gram, noise, save_h5

FIVE = "rank 5 of 16; it saw 5 samples for a width of 16"


def hessian(samples, width=16):
    x = noise(samples, width, seed=samples)
    return x.T @ x


def findings(kfac, line):
    return kfac(f"{line} --relative-damping 0.01 --json").json["findings"]


def layers(kfac, sources):
    return list(kfac(f"condition {sources} --layers --damping 1 --json").named)


@pytest.mark.parametrize("second", ["B", "G"])
def test_a_side_may_come_first(kfac, second):
    a, g = gram(4, 40), gram(3, 30)
    save_h5("f.h5", {"net/A_fc1": a, f"net/{second}_fc1": g})
    result = kfac("condition f.h5 --layers --json")
    assert result.named["net/fc1"]["condition"] == pytest.approx(np.linalg.cond(np.kron(g, a)))
    np.save("A_fc1.npy", a)
    np.save(f"{second}_fc1.npy", g)
    assert layers(kfac, f"A_fc1.npy {second}_fc1.npy") == ["fc1"]


def test_weights_and_inverses_that_are_named_so_do_not_pair(kfac):
    weights = {"A_q": noise(12, 12), "B_q": noise(12, 12, seed=1)}
    save_h5("f.h5", {"A": gram(4), "G": gram(3), "A_inv": gram(4), "G_inv": gram(3), **weights})
    assert layers(kfac, "f.h5") == ["f"]


@pytest.mark.parametrize(
    ("factor", "count"),
    [
        ("fc.H", "fc.nsamples"),
        ("fc/H", "fc/num_samples"),
        ("fc_H", "fc_n"),
        ("fc", "fc.count"),
        ("H_fc", "n_fc"),
        ("H/fc", "tokens/fc"),
        ("model.fc.weight", "model.fc.n_tokens"),
        ("fc.H", "nsamples"),
    ],
)
def test_a_count_is_found_beside_its_factor(kfac, factor, count):
    save_h5("f.h5", {factor: hessian(5), count: np.int64(5)})
    save_file({factor: hessian(5)}, "f.safetensors", metadata={count: "5"})
    for path in "f.h5", "f.safetensors":
        (finding,) = findings(kfac, f"check {path}")
        assert (finding["rule"], finding["rank"]) == ("singular", 5)
        assert FIVE in finding["message"]


@pytest.mark.parametrize("holder", ["fc/H", "fc", "/"])
def test_a_count_may_be_an_attribute(kfac, holder):
    save_h5("f.h5", {"fc/H": hessian(5)})
    with h5py.File("f.h5", "a") as file:
        file[holder].attrs["nsamples"] = 5
    assert FIVE in findings(kfac, "check f.h5")[0]["message"]


def test_starved_experts_are_named_and_nothing_is_rescaled(kfac):
    counts = [400, 5, 0]
    arrays = {f"experts.{i}.H": hessian(n) for i, n in enumerate(counts)}
    save_h5("f.h5", arrays | {f"experts.{i}.num_samples": n for i, n in enumerate(counts)})
    empty, starved = findings(kfac, "check f.h5")
    assert (empty["name"], empty["rule"], empty["damping"]) == ("experts.2.H", "zero", None)
    assert "it saw 0 samples for a width of 16" in empty["message"]
    assert (starved["name"], FIVE in starved["message"]) == ("experts.1.H", True)
    trace = kfac("inspect f.h5 --json").named["experts.0.H"]["trace"]
    assert trace == pytest.approx(np.trace(arrays["experts.0.H"]))


def test_a_stack_may_have_a_count_for_each_member(kfac):
    save_h5("f.h5", {"moe/H": np.stack([hessian(40), hessian(5)]), "moe/counts": np.array([40, 5])})
    assert [finding["name"] for finding in findings(kfac, "check f.h5")] == ["moe/H/1"]


@pytest.mark.parametrize("count", [3, 2.5, -1, np.nan])
def test_a_count_that_the_rank_refutes_is_not_used(kfac, count):
    save_h5("f.h5", {"fc/H": hessian(12), "fc/nsamples": count})
    assert "singular" not in [finding["rule"] for finding in findings(kfac, "check f.h5")]


def test_bounds_do_not_hide_a_starved_factor(kfac):
    save_h5("f.h5", {"fc/H": hessian(30, width=1000), "fc/nsamples": 30})
    assert [finding["rank"] for finding in findings(kfac, "check f.h5")] == [30]


def test_a_damped_k_fac_layer_may_have_a_small_batch(kfac):
    save_h5("f.h5", {"fc/A": hessian(5), "fc/G": gram(3, 5), "fc/n": 5})
    assert findings(kfac, "check f.h5") == []
