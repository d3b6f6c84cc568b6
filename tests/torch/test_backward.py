"""`recording.backward`, against dense Gauss-Newton matrices from autograd."""

import os
import re

import h5py
import numpy as np
import pytest

import kfac_cli
from kfac_cli.model import arrays
from tests.support import ROOT, load_h5, relative
from tests.torch.support import custom, gram, recorded, sums, watch

LOSSES = ["cross-entropy", "binary-cross-entropy", "mse"]
MODELS = ["mlp", "convolution", "sequence", "pooled sequence"]


def mix(hidden, axis=1):
    """Let each position see the earlier ones."""
    return hidden.cumsum(axis).tanh()


def problem(torch, kind, loss):
    nn = torch.nn
    if kind == "convolution":
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))
        x = torch.randn(5, 2, 3, 3)
    elif kind == "pooled sequence":
        forward = lambda self, x: self["3"](mix(self["0"](x)).mean(1))  # noqa: E731
        model = custom(nn, forward, **{"0": nn.Linear(2, 4), "3": nn.Linear(4, 3)})
        x = torch.randn(5, 4, 2)
    else:
        model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Identity(), nn.Linear(4, 3))
        x = torch.randn(5, 2) if kind == "mlp" else torch.randn(5, 4, 2)
    shape = model(x).shape
    y = torch.randint(3, shape[:-1]) if loss == "cross-entropy" else torch.rand(shape)
    return model, x, y


def summed(torch, loss, outputs, y):
    functional = torch.nn.functional
    if loss == "cross-entropy":
        return functional.cross_entropy(outputs.flatten(0, -2), y.flatten(), reduction="sum")
    function = functional.mse_loss if loss == "mse" else functional.binary_cross_entropy_with_logits
    return function(outputs, y, reduction="sum")


def gauss_newton(torch, loss, outputs, y, tensor):
    """J^T H J, with J the Jacobian of all the outputs with respect to all of `tensor`."""
    rows = [torch.autograd.grad(one, tensor, retain_graph=True)[0] for one in outputs.flatten()]
    jacobian = torch.stack(rows).flatten(1)
    hessian = torch.autograd.functional.hessian(lambda f: summed(torch, loss, f, y), outputs)
    return (jacobian.T @ hessian.reshape(len(rows), -1) @ jacobian).numpy()


def dense_g(torch, model, x, y, loss, name):
    outputs, seen = watch(model, lambda: model(x))
    output = seen[name][1]
    matrix = gauss_newton(torch, loss, outputs, y, output)
    if output.ndim == 4:
        return np.einsum("nchwndhw->cd", matrix.reshape(*output.shape, *output.shape))
    width = output.shape[-1]
    return np.einsum("scsd->cd", matrix.reshape(-1, width, len(matrix) // width, width))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", MODELS)
def test_exact_is_the_gauss_newton_matrix_and_sampled_comes_near(torch, nn, kind, loss):
    model, x, y = problem(torch, kind, loss)
    recording = recorded(model, x, y, loss)
    exact = sums(recording)
    sampled = sums(recorded(model, x, y, loss, "sampled", samples=200))
    empirical = sums(recorded(model, x, y, loss, "empirical"))
    assert (recording.notes, recording.skipped) == ({}, {})
    for name in "0", "3":
        expected = dense_g(torch, model, x, y, loss, name)
        assert relative(exact[f"{name}/G"], expected) < 1e-12
        # There are at least 1,000 draws, so the noise is near 5%.
        assert 1e-4 < relative(sampled[f"{name}/G"], expected) < 0.15
        assert relative(exact[f"{name}/A"], empirical[f"{name}/A"]) < 1e-14


@pytest.mark.parametrize("loss", LOSSES)
def test_empirical_is_a_backward_of_the_summed_loss_and_grad_is_left_alone(torch, nn, loss):
    model, x, y = problem(torch, "sequence", loss)
    with kfac_cli.torch.record(model, grad_scale=1) as own:
        summed(torch, loss, model(x), y).backward()
    model[0].weight.grad = None
    before = model[3].weight.grad.clone()
    result = kfac_cli.factors(recorded(model, x, y, loss, "empirical"))
    assert kfac_cli.compare(result, kfac_cli.factors(own), rtol=1e-13).passed
    assert all(row["gradient_error"] < 1e-14 for row in result.rows)
    assert model[0].weight.grad is None
    assert torch.equal(model[3].weight.grad, before)
    assert not os.listdir()


@pytest.mark.parametrize("block", [2**19, 40])
@pytest.mark.parametrize("loss", LOSSES)
def test_ekfac_reduce_and_fisher_are_of_the_exact_fisher(torch, nn, monkeypatch, loss, block):
    monkeypatch.setattr(arrays, "BLOCK", block)
    model, x, y = problem(torch, "pooled sequence", loss)
    model["0"].bias = None
    recording = recorded(model, x, y, loss)
    f = gauss_newton(torch, loss, model(x), y, model["0"].weight) / len(x)
    result = kfac_cli.factors(recording, normalize="examples", ekfac=True)
    found = {name: result.arrays[f"0/{name}"] for name in ("A", "G", "QA", "QG")}
    basis = np.kron(found["QG"], found["QA"])
    corrected = np.diag(basis.T @ f @ basis)
    assert relative(result.arrays["0/corrected_eigenvalues"].ravel(), corrected) < 1e-12
    assert [result.rows[0][key] for key in ("samples", "examples", "divisor")] == [20, 5, 20]

    # Under reduce, G is the Gauss-Newton matrix of a bias.
    model["0"].bias = nn.Parameter(torch.zeros(4))
    reduced = kfac_cli.factors(recording, approximation="reduce").arrays
    assert (
        relative(reduced["0/G"], gauss_newton(torch, loss, model(x), y, model["0"].bias) / 5)
        < 1e-12
    )

    row = kfac_cli.fisher(recording).rows[0]
    approximations = {
        "expand": np.kron(found["G"], found["A"]),
        "reduce": np.kron(reduced["0/G"], reduced["0/A"]),
        "ekfac": basis @ np.diag(corrected) @ basis.T,
        "diagonal": np.diag(np.diag(f)),
    }
    assert row["examples"] == 5
    for name, matrix in approximations.items():
        assert row[f"error_{name}"] == pytest.approx(relative(matrix, f))


def test_exact_over_positions_says_what_it_cannot_give(torch, nn, kfac):
    forward = lambda self, x: self.head(mix(self.body(x)))  # noqa: E731
    model = custom(nn, forward, body=nn.Linear(2, 4), head=nn.Linear(4, 3))
    x, y = torch.randn(5, 4, 2), torch.randint(3, (5, 4))
    recording = recorded(model, x, y, path="r.h5")
    assert [*recording.notes] == ["body"]
    assert "cross terms" in kfac("factors r.h5").err
    for line in "factors r.h5 --ekfac", "factors r.h5 --approximation reduce", "fisher r.h5":
        assert kfac(line).refused("Record the sampled Fisher")
    sampled = sums(recorded(model, x, y, fisher="sampled", samples=300))
    assert relative(sampled["body/G"], dense_g(torch, model, x, y, "cross-entropy", "body")) < 0.1


@pytest.mark.parametrize("fisher", ["empirical", "exact", "sampled"])
def test_a_label_of_minus_100_is_left_out_and_the_file_names_its_fisher(torch, nn, kfac, fisher):
    model, x, y = problem(torch, "mlp", "cross-entropy")
    y[3:] = -100
    found = sums(recorded(model, x, y, fisher=fisher, path="r.h5"))
    assert relative(found["0/G"], sums(recorded(model, x[:3], y[:3], fisher=fisher))["0/G"]) < 1e-13
    assert kfac("factors r.h5 -o f.h5").code == 0
    with h5py.File("r.h5") as recording, h5py.File("f.h5") as factors:
        assert recording.attrs["fisher"] == factors["0/G"].attrs["fisher"] == fisher
        assert recording.attrs["recording_version"] == (1 if fisher == "empirical" else 2)


def test_a_seed_fixes_the_draws_and_leaves_pytorch_s_own_alone(torch, nn):
    model, x, y = problem(torch, "mlp", "mse")
    state = torch.get_rng_state()
    first, again, other = (
        sums(recorded(model, x, y, "mse", "sampled", seed=seed))["3/G"] for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert relative(first, other) > 0.1
    assert torch.equal(state, torch.get_rng_state())


def test_further_batches_need_no_next(torch, nn):
    model, x, y = problem(torch, "convolution", "cross-entropy")
    with kfac_cli.torch.record(model) as recording:
        for part in slice(3), slice(3, 5):
            outputs = model(x[part])
            recording.backward(outputs, y[part], loss="cross-entropy", fisher="exact")
            outputs.sum().backward()  # training may go on with the same outputs
    result = kfac_cli.factors(recording)
    assert result.passed
    assert kfac_cli.compare(result, kfac_cli.factors(recorded(model, x, y)), rtol=1e-12).passed


@pytest.mark.parametrize("length", [3, 6])
@pytest.mark.parametrize(
    "shape", ["sequence first", "pooled", "inside", "flat", "flat by position"]
)
def test_the_axis_of_examples_is_found_by_evidence(torch, nn, shape, length):
    def plain(self, x):
        return self.head(mix(self.body(x)))

    forwards = {
        "sequence first": lambda self, x: self.head(mix(self.body(x), axis=0)),
        "pooled": lambda self, x: self.head(mix(self.body(x), axis=0))[-1],
        "inside": lambda self, x: self.head(mix(self.body(x.transpose(0, 1)).transpose(0, 1))),
        "flat": lambda self, x: self.head(mix(self.body(x)).flatten(0, 1)),
        "flat by position": lambda self, x: self.head(
            mix(self.body(x.transpose(0, 1).flatten(0, 1)).view(length, 3, 4).transpose(0, 1))
        ),
    }
    modules = {"body": nn.Linear(2, 4), "head": nn.Linear(4, 5)}
    x, y = torch.randn(3, length, 2), torch.randint(5, (3, length))
    if shape == "pooled":
        y[:, :-1] = -100
    expected = recorded(custom(nn, plain, **modules), x, y, fisher="empirical")
    if shape in ("sequence first", "pooled"):
        x = x.transpose(0, 1)
    y = {"sequence first": y.T, "pooled": y[:, -1], "flat": y.flatten()}.get(shape, y)
    found = recorded(custom(nn, forwards[shape], **modules), x, y, fisher="empirical")
    assert not found.notes
    reduced = [kfac_cli.factors(one, approximation="reduce") for one in (found, expected)]
    assert kfac_cli.compare(*reduced, rtol=1e-12).passed


def test_checkpointing_and_frozen_layers(torch, nn):
    from torch.utils.checkpoint import checkpoint

    model, x, y = problem(torch, "mlp", "mse")
    expected = sums(recorded(model, x, y, "mse"))
    model[3].requires_grad_(False)

    def run(reentrant):
        with kfac_cli.torch.record(model) as recording:
            outputs = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
            recording.backward(outputs, y, loss="mse", fisher="exact")
        return sums(recording)

    assert kfac_cli.compare(run(False), expected, rtol=1e-13).passed
    with pytest.raises(kfac_cli.InvalidParameterError, match="use_reentrant=False"):
        run(True)


def test_what_cannot_be_right_is_refused(torch, nn):
    model, x, y = problem(torch, "mlp", "cross-entropy")
    for targets, options, words in (
        (y, {"loss": "hinge"}, "loss is one of"),
        (y, {"fisher": "true"}, "fisher is one of"),
        (y, {"samples": 2}, "goes with"),
        (y, {"fisher": "sampled", "samples": 0}, "1 or more"),
        (y, {"loss": "mse"}, "must be 5x3"),
        (y[:4], {}, "last axis"),
        (y + 3, {}, "3 classes"),
    ):
        with pytest.raises(kfac_cli.KfacError, match=words):
            recorded(model, x, targets, **options)
    with pytest.raises(kfac_cli.KfacError, match=r'1,024.*fisher="sampled"'):
        recorded(nn.Linear(2, 1025), x, y)

    def two(first, second):
        with kfac_cli.torch.record(model) as recording:
            for fisher in first, second:
                if fisher:
                    recording.backward(model(x), y, loss="cross-entropy", fisher=fisher)
                else:
                    model(x).sum().backward()

    with pytest.raises(kfac_cli.InvalidParameterError, match="one kind of gradient"):
        two("exact", "sampled")
    with pytest.raises(kfac_cli.InvalidParameterError, match="needs grad_scale"):
        two(None, None)
    with pytest.raises(kfac_cli.KfacError, match="not complete"), kfac_cli.torch.record(model) as r:
        kfac_cli.factors(r)


@pytest.mark.parametrize("length", [3, 4])
def test_a_table_that_all_examples_share_is_named(torch, nn, length):
    def forward(self, x):
        distances = torch.arange(length) - torch.arange(length)[:, None]
        return self.head(self.table(distances.abs())[..., 0] @ self.body(x))

    model = custom(
        nn, forward, table=nn.Embedding(4, 1), body=nn.Linear(2, 2), head=nn.Linear(2, 2)
    )
    x = torch.randn(3, length, 2)
    recording = recorded(model, x, x, "mse", "empirical")
    assert [*recording.skipped, *recording.notes] == ["table"]


def test_a_table_of_positions_does_not_make_them_the_examples(torch, nn):
    def forward(self, x):
        return self.head(x + self.places(torch.arange(4)[None]))

    model = custom(nn, forward, places=nn.Embedding(4, 2), head=nn.Linear(2, 2))
    x = torch.randn(3, 4, 2)
    recording = recorded(model, x, x, "mse", "empirical")
    assert [*recording.skipped] == ["places"]
    assert kfac_cli.factors(recording).rows[0]["examples"] == 3


def test_a_compiled_model_is_recorded_eagerly(torch, nn):
    model, x, y = problem(torch, "mlp", "cross-entropy")
    expected = sums(recorded(model, x, y))
    part = torch.compile(model[3], backend="eager")
    for compiled in torch.compile(model, backend="eager"), nn.Sequential(*model[:3], part):
        compiled(x)
        assert kfac_cli.compare(sums(recorded(compiled, x, y)), expected, atol=0).passed


@pytest.mark.parametrize("fisher", ["empirical", "exact"])
def test_ranks_are_joined_whatever_their_prefix_and_length(torch, nn, kfac, fisher):
    model = nn.Sequential(nn.Embedding(6, 2), nn.Linear(2, 3))
    batches = [(torch.randint(6, shape), torch.randint(3, shape)) for shape in ((3, 4), (2, 6))]
    wrapped = custom(nn, lambda self, x: self.module(x), module=model)
    with kfac_cli.torch.record(model, "all.h5") as recording:
        for x, y in batches:
            recording.backward(model(x), y, loss="cross-entropy", fisher=fisher)
    recorded(model, *batches[0], fisher=fisher, path="rank0.h5")
    recorded(wrapped, *batches[1], fisher=fisher, path="rank1.h5")
    with h5py.File("rank0.h5", "a") as file:
        for name in list(file):
            file.move(name, f"_orig_mod.module.{name}")
    flags = "--normalize examples" + (" --ekfac" if fisher == "empirical" else "")
    done = kfac(f"factors rank*.h5 -o joined.h5 {flags}")
    assert "Rebuilt autograd's gradient of 2 modules" in done.out
    kfac(f"factors all.h5 -o f.h5 {flags}")
    assert kfac_cli.compare(load_h5("joined.h5"), load_h5("f.h5"), rtol=1e-10).passed

    recorded(model, *batches[0], fisher="sampled", path="rank0.h5")
    assert kfac("factors rank*.h5").refused("differ in its fisher")
    recorded(model, *batches[0], fisher=fisher, path="rank0.h5", select="1")
    assert kfac("factors rank*.h5").refused("rank0.h5 lacks 0")


def test_the_readme_s_test_passes_a_right_kfac_and_fails_a_wrong_one(torch, nn):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (code,) = [block for block in blocks if "def test_my_kfac" in block]
    model, x, y = problem(torch, "mlp", "cross-entropy")
    factors = {}
    for name, (inputs, _) in watch(model, lambda: model(x))[1].items():
        factors[f"{name}/A"] = gram(nn.functional.pad(inputs, (0, 1), value=1)) / len(x)
        factors[f"{name}/G"] = dense_g(torch, model, x, y, "cross-entropy", name) / len(x)
    names = {"kfac_cli": kfac_cli, "my_kfac": lambda *_: factors}
    exec(code, names)
    names["test_my_kfac"](model, x, y)
    factors["0/G"] *= 1.01
    with pytest.raises(AssertionError, match="0/G"):
        names["test_my_kfac"](model, x, y)


@pytest.mark.parametrize("path", [None, "r.h5"])
def test_a_recording_s_square_samples_are_no_factors(torch, nn, path):
    # The last layer's exact gradients are [N, C, C], and here its input is square too.
    recording = recorded(nn.Linear(5, 4), torch.randn(5, 5), torch.arange(5) % 4, path=path)
    advice = "is a recording, which holds samples"
    checked = kfac_cli.check(recording)
    assert not checked.passed
    assert not checked.findings
    assert advice in checked.errors[0]
    assert kfac_cli.check(recording, allow_empty=True).passed
    assert len(kfac_cli.inspect(recording).rows) == 5
    for function in kfac_cli.condition, kfac_cli.spectrum, kfac_cli.load:
        with pytest.raises(kfac_cli.NothingFoundError, match=advice):
            function(recording)
    assert kfac_cli.compare(recording, recording).passed
    assert advice in str(kfac_cli.compare(kfac_cli.factors(recording), recording))


@pytest.mark.parametrize("own_backward", [False, True])
@pytest.mark.parametrize("examples", [3, 4])
def test_relative_positions_are_no_examples(torch, nn, examples, own_backward):
    def forward(self, ids):
        distances = torch.arange(4)[:, None] - torch.arange(4) + 3
        return self.bias(distances)[..., 0].softmax(-1) @ self.tokens(ids)

    model = custom(nn, forward, tokens=nn.Embedding(9, 2), bias=nn.Embedding(7, 1))
    ids, y = torch.randint(9, (examples, 4)), torch.randn(examples, 4, 2)
    with kfac_cli.torch.record(model, grad_scale=1) as recording:
        if own_backward:
            model(ids).square().sum().backward()
        else:
            recording.backward(model(ids), y, loss="mse", fisher="empirical")
    assert list(recording.skipped) == ["bias"]
    assert "shared by all examples" in recording.skipped["bias"]


def test_a_mask_that_is_sequence_first_is_suspected(torch, nn):
    model = custom(nn, lambda self, x: self.fc(x).cumsum(0), fc=nn.Linear(2, 2))
    x, y = torch.randn(5, 3, 2), torch.randn(5, 3, 2)
    assert not recorded(model, x, y, "mse", "empirical", mask=torch.ones(3, 5)).notes
    notes = recorded(model, x, y, "mse", "empirical", mask=torch.ones(5, 3)).notes
    assert "mask must be [N, T]" in notes["fc"]


def test_one_reason_for_all_modules_is_given_once(torch, nn):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    recording = recorded(model, torch.randn(3, 4, 2), torch.randn(3, 4, 2), "mse")
    with pytest.raises(kfac_cli.SourceError, match="for each of 0, 1") as raised:
        kfac_cli.fisher(recording)
    assert str(raised.value).count("Record the sampled Fisher") == 1


def test_an_embedding_that_looks_up_other_ids_is_left_out(torch, nn):
    class Positions(nn.Embedding):
        def forward(self, mask):
            return super().forward(mask.cumsum(1))

    class Tokens(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids)

    def forward(self, ids):
        return self.tokens(ids) + self.positions(torch.ones_like(ids))

    model = custom(nn, forward, tokens=Tokens(9, 2), positions=Positions(5, 2))
    recording = recorded(model, torch.randint(9, (3, 4)), torch.randn(3, 4, 2), "mse", "empirical")
    assert list(recording.skipped) == ["positions"]
    assert kfac_cli.factors(recording).passed


def test_rows_that_a_mask_picked_are_not_taken_for_mixed_examples(torch, nn):
    mask = torch.tensor([[1, 0, 0], [1, 1, 1]])
    model = custom(nn, lambda self, x: self.fc(x)[mask.bool()], fc=nn.Linear(2, 2))
    x, y = torch.randn(2, 3, 2), torch.randn(4, 2)
    assert not recorded(model, x, y, "mse", "empirical", mask=mask).notes
