"""Recordings and two arrays against the answers of curvlinops, kronfluence and autograd."""

import itertools
import shutil

import h5py
import numpy as np
import pytest

import kfac_cli
from kfac_cli.model import arrays
from kfac_cli.samples import fisher_norm
from tests.support import DATA, dense_layer, load_h5, noise, relative, save, save_h5

ORACLES = DATA / "oracles"


def cases(*files):
    found = []
    for name in files:
        with h5py.File(ORACLES / f"{name}.h5") as file:
            found += [f"{name}.h5:{case}" for case in file]
    return found


def opened(case):
    path, group = case.split(":")
    with h5py.File(ORACLES / path) as file:
        return {k: v[()] for k, v in file[group].items()}, dict(file[group].attrs)


def sources(case):
    """The case as a recording and, unless it is an Embedding, as two arrays with flags."""
    held, facts = opened(case)
    at = f"{ORACLES}/{case}"
    if facts["module"] == "Embedding":
        return [[at]]
    flags = ["--bias"] * bool(facts["bias"]) + ["--mask", f"{at}/mask"] * ("mask" in held)
    keys = "kernel", "stride", "dilation", "groups", "padding", "padding_mode", "output_padding"
    for key in filter(facts.__contains__, keys):
        flags += [f"--{key.replace('_', '-')}", "x".join(map(str, np.ravel(facts[key])))]
    if "kernel" in facts:
        flags += ["--spatial-dims", facts["module"][-2]]
        flags += ["--transposed"] * ("Transpose" in facts["module"])
    elif held["input"].ndim == 3:
        flags += ["--channel-axis", "2"]
    return [[at], [f"{at}/input", f"{at}/grad_output", *flags]]


@pytest.fixture(params=[2**19, 40], ids=["whole", "in small blocks"])
def block(request, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", request.param)


def results(kfac, source, flags):
    done = kfac(f"factors -o f.h5 --force {flags}", *source)
    assert done.code == 0, done.err
    return load_h5("f.h5"), done


@pytest.mark.parametrize("case", cases("conv", "masked", "embedding", "ekfac", "reduce"))
def test_factors_are_the_libraries(kfac, case, block):
    held, facts = opened(case)
    flags = "--normalize " + ("samples" if facts["library"].startswith("kron") else "examples")
    flags += " --approximation reduce" * case.startswith("reduce")
    flags += " --ekfac" * ("QA" in held)
    for source in sources(case):
        found, done = results(kfac, source, flags)
        assert ("kronfluence keeps it" in done.err) == ("leaks" in case or "padding_idx" in case)
        for name, values in found.items():
            if "leaks" not in case or name in ("A", "QA"):
                pair = (abs(values), abs(held[name])) if name[0] == "Q" else (values, held[name])
                assert relative(*pair) < 1e-10, name


def test_a_gradient_at_padding_is_left_out_and_its_share_is_given(kfac):
    held, _ = opened(case := "masked.h5:gradient_leaks_into_padding")
    found, done = results(kfac, sources(case)[0], "")
    g = held["grad_output"][held["mask"] == 1]
    assert relative(found["G"], g.T @ g / len(g)) < 1e-12
    assert f"{100 * (1 - np.trace(found['G']) / np.trace(held['G'])):.3g}%" in done.err


@pytest.mark.parametrize("case", cases("fisher"))
def test_fisher_gives_the_errors_of_the_dense_operators(kfac, case, block):
    held, facts = opened(case)
    for source in sources(case):
        row = kfac("fisher --json", *source).row
        errors = {k: facts[f"error_{k}"] for k in ("expand", "reduce", "ekfac", "diagonal")}
        assert {k: row[f"error_{k}"] for k in errors} == pytest.approx(errors, abs=1e-10)
        assert row["examples"] == len(held["input"])
        assert row["closest"] == min(errors, key=errors.get)


def write(path, modules):
    with h5py.File(path, "w") as file:
        for name, held in modules.items():
            group = file.create_group(name)
            for key, value in held.items():
                (group if isinstance(value, np.ndarray) else group.attrs)[key] = value


def linear(n=6, t=4, ins=3, outs=2, seed=0):
    a, g = noise(n, t, ins, seed=seed), noise(n, t, outs, seed=seed + 1)
    gradient = np.einsum("nto,nti->oi", g, a)
    return {"module": "Linear", "input": a, "grad_output": g, "weight_grad": gradient}


def dense_errors(a, g, mask):
    """From a [N, T, in] and g [N, T, out], with F formed."""
    a, g, n = a * mask[..., None], g * mask[..., None], len(a)
    d = np.einsum("nto,nti->noi", g, a).reshape(n, -1)
    f, mean, total = d.T @ d / n, a.sum(1) / mask.sum(1)[:, None], g.sum(1)
    fa, fg = np.einsum("nti,ntj->ij", a, a) / mask.sum(), np.einsum("nti,ntj->ij", g, g) / n
    q = np.kron(np.linalg.eigh(fg)[1], np.eye(len(fa)) if a.min() == 0 else np.linalg.eigh(fa)[1])
    approximations = {
        "expand": np.kron(fg, fa),
        "reduce": np.kron(total.T @ total, mean.T @ mean) / n**2,
        "ekfac": (q * np.diag(q.T @ f @ q)) @ q.T,
        "diagonal": np.diag(np.diag(f)),
    }
    return {f"error_{kind}": relative(k, f) for kind, k in approximations.items()}


@pytest.mark.parametrize("shape", [(9, 5, 4, 3), (7, 2, 14, 12), (3, 2, 9, 8)])
@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
def test_fisher_of_masked_layers_is_the_dense_formula(kfac, monkeypatch, block, kind, shape):
    monkeypatch.setattr(fisher_norm, "HELD", 200)
    monkeypatch.setattr(fisher_norm, "PASSING", 100)
    held, mask = linear(*shape), noise(*shape[:2], seed=5) > -0.5
    mask[:, 0], a = True, held["input"]
    del held["weight_grad"]
    if kind == "Embedding":
        held |= {"input": a.argmax(-1), "num_embeddings": shape[2], "module": kind}
        a = np.eye(shape[2])[held["input"]]
    write("r.h5", {"m": held | {"mask": mask}})
    done, expected = kfac("fisher r.h5 --json"), dense_errors(a, held["grad_output"], mask)
    assert {key: done.row[key] for key in expected} == pytest.approx(expected, abs=1e-7)
    assert "low rank" in done.err


def test_fisher_of_a_grouped_layer_counts_what_lies_between_its_groups(kfac):
    save(a=(a := noise(20, 6)), g=(g := noise(20, 4, seed=1)))
    d = np.einsum("nko,nki->nkoi", g.reshape(20, 2, 2), a.reshape(20, 2, 3)).reshape(20, -1)
    f, k = d.T @ d / 20, np.zeros((12, 12))
    for i, (x, y) in enumerate(zip(np.split(a, 2, 1), np.split(g, 2, 1), strict=True)):
        k[6 * i : 6 * i + 6, 6 * i : 6 * i + 6] = np.kron(y.T @ y, x.T @ x) / 400
    row = kfac("fisher a.npy g.npy --groups 2 --json").row
    assert row["error_expand"] == pytest.approx(relative(k, f))


def test_a_whole_recording_gives_a_layer_for_each_module(kfac):
    write("r.h5", {"fc1": linear(), "blocks/fc2": linear(seed=2)})
    done = kfac("factors r.h5 -o f.h5")
    assert "Rebuilt autograd's gradient of 2 modules" in done.out
    assert set(load_h5("f.h5")) == {"fc1/A", "fc1/G", "blocks/fc2/A", "blocks/fc2/G"}
    assert set(kfac("factors r.h5 --json --exclude", "blocks/*").named) == {"fc1/A", "fc1/G"}
    assert kfac("factors r.h5:fc3").refused("Did you mean fc1")
    assert kfac("factors r.h5 --kernel 3").refused("--kernel", "its own geometry")
    assert kfac("factors f.h5").refused("no recording", "GRADS")


@pytest.mark.parametrize(("change", "words"), [(8, "0.125 times"), (np.eye(2, 3), "elsewhere")])
def test_a_recording_that_does_not_add_up_to_the_gradient_fails(kfac, change, words):
    held = linear()
    write("r.h5", {"fc": held | {"weight_grad": held["weight_grad"] * change}})
    for command in ("factors", "fisher"):
        done = kfac(f"{command} r.h5")
        assert done.code == 1
        assert words in done.err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"module": "LSTM"}, "kfac knows"),
        ({"module": "Conv2d"}, "needs the attribute kernel"),
        ({"grad_output": noise(4, 6, 2)}, "same [N] or [N, T]"),
        ({"mask": np.ones((4, 6))}, "must be [N, T]"),
        ({"mask": np.full((6, 4), 2)}, "holds 2"),
        ({"mask": np.zeros((6, 4))}, "no samples"),
        ({"weight_grad": noise(3, 2)}, "3x2"),
        ({"input": np.full((6, 4, 3), np.nan)}, "NaN"),
    ],
)
def test_a_bad_module_is_named_and_the_others_are_done(kfac, change, words):
    write("r.h5", {"bad": linear() | change, "good": linear()})
    done = kfac("factors r.h5 -o f.h5 --json")
    assert done.refused("bad", words)
    assert set(load_h5("f.h5")) == set(done.named) == {"good/A", "good/G"}
    assert kfac("fisher r.h5 --json").row["name"] == "good"


def test_a_recording_of_a_later_version_is_refused(kfac):
    write("r.h5", {"fc": linear()})
    with h5py.File("r.h5", "a") as file:
        file.attrs["recording_version"] = 3
    assert kfac("factors r.h5").refused("version 3", "Upgrade")


def test_padding_may_hold_anything(kfac):
    held, mask = linear(), np.tri(6, 4) > 0
    rows = held["input"][mask]
    held["input"][~mask] = np.nan
    write("r.h5", {"fc": held | {"mask": mask}})
    assert relative(results(kfac, ["r.h5:fc"], "")[0]["A"], rows.T @ rows / len(rows)) < 1e-14


def test_ekfac_results_pass_check_and_precondition_as_the_libraries_do(kfac):
    for case in cases("ekfac"):
        held, facts = opened(case)
        results(kfac, sources(case)[0], "--ekfac --normalize examples")
        assert not kfac("check f.h5 --json").findings
        save(v=held["gradient"])
        kfac(
            "precondition v.npy f.h5 --curvature ekfac -o p.npy --force --damping", facts["damping"]
        )
        assert relative(np.load("p.npy"), held["preconditioned"]) < 1e-10


@pytest.mark.parametrize("mode", ["factor", "pi", "exact"])
def test_an_embedding_pairs_as_a_layer_and_is_never_dense(kfac, mode):
    held, _ = opened(case := "embedding.h5:embedding")
    results(kfac, sources(case)[0], "--normalize examples")
    a, v = np.diag(held["A_diagonal"]), held["weight_grad"]
    save(v=v)
    damped = f"--damping 0.1 --damping-mode {mode}"
    kfac(f"precondition v.npy f.h5 {damped} --transpose -o p.npy")
    dense = dense_layer(a, held["G"], 0.1, mode)
    assert relative(np.load("p.npy").T.ravel(), np.linalg.solve(dense, v.T.ravel())) < 1e-10
    layer = kfac(f"condition f.h5 --layers {damped} --json").row
    assert layer["condition"] == pytest.approx(np.linalg.cond(dense))
    assert kfac(f"check f.h5 {damped}").code == 0


def test_a_vocabulary_too_wide_for_a_matrix_goes_through_every_command(kfac):
    held = {"input": np.arange(24).reshape(6, 4) * 999, "grad_output": noise(6, 4, 3)}
    write("r.h5", {"e": held | {"module": "Embedding", "num_embeddings": 200_000}})
    assert kfac("factors r.h5 --ekfac -o k.h5").code == kfac("factors r.h5 -o f.h5").code == 0
    for line in (
        "fisher r.h5",
        "check f.h5 --damping 1e-3",
        "check k.h5 --damping 1e-3",
        "condition k.h5 --layers --curvature ekfac --damping 1e-3",
        "spectrum f.h5",
        "regularize f.h5 --min-eigenvalue 1e-3 -o g.h5",
    ):
        done = kfac(line)
        assert done.code == 0, (line, done.out, done.err)
    before, after = (load_h5(name)["e/A_diagonal"] for name in ("f.h5", "g.h5"))
    assert relative(after, before.clip(1e-3)) < 1e-9
    save_h5("bad.h5", load_h5("f.h5") | {"e/A_diagonal": before - 0.01})
    assert ("indefinite", "e/A_diagonal") in kfac("check bad.h5 --json").findings


def test_three_axes_and_a_kernel_need_spatial_dims_only_where_they_fit_both_ways(kfac):
    save(x=noise(2, 9, 8), same=noise(2, 4, 8), shorter=noise(2, 4, 6))
    assert kfac("factors x.npy same.npy --kernel 3 --padding 1").refused("--spatial-dims")
    assert kfac("factors x.npy shorter.npy --kernel 3 --json").named["A"]["size"] == 27


GEOMETRIES = [
    (axes, transposed, mode)
    for axes, (transposed, mode) in itertools.product(
        (1, 2, 3),
        [(True, "zeros"), *((False, m) for m in ("zeros", "reflect", "replicate", "circular"))],
    )
]


@pytest.mark.parametrize(("axes", "transposed", "mode"), GEOMETRIES)
def test_any_geometry_gives_the_factor_of_autograd_s_patches(torch, block, axes, transposed, mode):
    rng = np.random.default_rng(axes)
    for _ in range(4):
        kernel, stride, dilation, padding = (
            tuple(map(int, rng.integers(1, 3, axes))) for _ in "1234"
        )
        given = {"stride": stride, "dilation": dilation, "padding": padding, "padding_mode": mode}
        if transposed:
            given["output_padding"] = tuple(int(rng.integers(s)) for s in stride)
        elif rng.random() < 0.4:
            given |= {"padding": "same", "stride": 1}
        kind = getattr(torch.nn, f"Conv{'Transpose' * transposed}{axes}d")
        x = torch.tensor(rng.standard_normal((2, 2, *[5] * axes)))
        width = 2 * np.prod(kernel)
        # With a one-hot kernel for each output channel, the output is the patches.
        layer, ones = kind(2, width, kernel, bias=False, **given), torch.eye(width).double()
        ones = ones.reshape(width, 2, *kernel)
        layer.weight.data = ones.transpose(0, 1) if transposed else ones
        patches = layer(x).detach()
        rows = patches.movedim(1, -1).reshape(-1, width).numpy()
        a, _ = kfac_cli.kronecker_factors(
            x, patches, kernel=kernel, spatial_dims=axes, transposed=transposed, **given
        )
        assert relative(a, rows.T @ rows / len(rows)) < 1e-13


def test_a_recording_of_version_1_opens(kfac):
    shutil.copy(DATA / "recording_v1.h5", "r.h5")
    done = kfac("factors r.h5 --json")
    assert done.code == 0
    assert {row["layer"] for row in done.rows} == {"embed", "conv", "fc"}
    assert all(row["gradient_error"] < 1e-6 for row in done.rows)
    assert [item["name"] for item in done.json["skipped"]] == ["norm"]


def warnings_of(done):
    return [line for line in done.err.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize("command", ["factors", "fisher"])
def test_each_kind_of_warning_is_given_once_for_all_its_modules(kfac, command):
    modules = {}
    for number, scale in enumerate((2, 4, 8)):
        module = linear(seed=number)
        module |= {"weight_grad": scale * module["weight_grad"], "mask": np.tri(6, 4)}
        modules[f"fc{number}"] = module | {"note": "its weight is computed."}
    write("r.h5", modules)
    note, mismatch, masked = warnings_of(kfac(f"{command} r.h5"))[:3]
    assert note == "warning: for each of fc0, fc1, fc2: its weight is computed."
    assert "fc0, fc1, fc2" in mismatch
    assert "between 0.125 and 0.5 times" in mismatch
    squares = [np.square(module["grad_output"]).sum(axis=-1) for module in modules.values()]
    shares = [100 * square[np.tri(6, 4) == 0].sum() / square.sum() for square in squares]
    assert f"between {min(shares):.3g}% and {max(shares):.3g}% of G's trace" in masked


def test_a_tiny_masked_gradient_is_given_without_an_exponent(kfac):
    module = linear()
    module["grad_output"][np.tri(6, 4) == 0] *= 1e-6
    del module["weight_grad"]
    write("r.h5", {"fc": module | {"mask": np.tri(6, 4)}})
    (warning,) = warnings_of(kfac("factors r.h5"))
    assert "less than 0.01% of G's trace" in warning


def test_a_weight_gradient_of_zero_is_a_mismatch(kfac):
    write("r.h5", {"fc": linear() | {"weight_grad": np.zeros((2, 3))}})
    done = kfac("factors r.h5")
    assert done.code == 1
    assert "differs from autograd's" in done.err
