"""The recorder on tiny models, against gradients that autograd gives an example at a time."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kfac_cli
from tests.support import ROOT, load_h5, relative, save_h5
from tests.torch.support import custom


def loss(output, axis=0):
    return output.sin().sum() / output.shape[axis]


def run(model, x, axis=0, **options):
    with kfac_cli.torch.record(model, "r.h5", grad_scale=x.shape[axis], **options) as recording:
        loss(model(x), axis).backward()
    return recording


def factors(kfac, flags=""):
    done = kfac(f"factors r.h5 --normalize examples -o f.h5 --force --json {flags}")
    assert done.code == 0, done.err
    return load_h5("f.h5"), done


def hooks(model):
    held = [m._forward_hooks or m._forward_pre_hooks for m in model.modules()]
    return [x for x in [*held, *(p._backward_hooks for p in model.parameters())] if x]


def conv1d_of_hugging_face(torch, outs, ins):
    class Conv1D(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.nf = outs
            self.weight = torch.nn.Parameter(torch.randn(ins, outs))
            self.bias = torch.nn.Parameter(torch.randn(outs))

        def forward(self, x):
            return x @ self.weight + self.bias

    return Conv1D()


LAYERS = {
    "Linear": (lambda t: t.nn.Linear(4, 3), (4,)),
    "over positions": (lambda t: t.nn.Linear(4, 3, bias=False), (2, 3, 4)),
    "Conv1D": (lambda t: conv1d_of_hugging_face(t, 4, 4), (3, 4)),
    "Conv1d": (lambda t: t.nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular"), (2, 7)),
    "Conv2d": (lambda t: t.nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2), (4, 5, 6)),
    "Conv3d": (lambda t: t.nn.Conv3d(2, 2, 2, 1, 1, padding_mode="reflect"), (2, 3, 3, 3)),
    "ConvTranspose1d": (lambda t: t.nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (4, 5)),
    "ConvTranspose2d": (lambda t: t.nn.ConvTranspose2d(2, 2, 3, (2, 1), dilation=2), (2, 3, 3)),
    "ConvTranspose3d": (lambda t: t.nn.ConvTranspose3d(1, 2, 2, 2), (1, 2, 2, 2)),
    "Embedding": (lambda t: t.nn.Embedding(9, 3, padding_idx=2, sparse=True), (4,)),
    "lazy": (lambda t: t.nn.LazyLinear(3), (4,)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_each_type_gives_the_fisher_of_autograd_s_examples(torch, nn, kfac, kind):
    make, shape = LAYERS[kind]
    model = nn.Sequential(make(torch), nn.ReLU(inplace=True))
    x = torch.randint(9, (6, *shape)) if kind == "Embedding" else torch.randn(6, *shape)
    recording = run(model, x)
    assert (recording.skipped, recording.notes, hooks(model)) == ({}, {}, [])
    each = [torch.autograd.grad(loss(model(one[None])), [*model.parameters()]) for one in x]
    d = np.array([np.concatenate([g.to_dense().ravel() for g in grads]) for grads in each])
    f = d.T @ d / len(x)
    row = kfac("fisher r.h5 --json").row
    assert row["gradient_error"] < 1e-13
    assert row["error_diagonal"] == pytest.approx(relative(np.diag(np.diag(f)), f))


def mlp(nn):
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 3))


def test_the_factors_are_those_worked_by_hand_and_the_gradients_are_untouched(torch, nn, kfac):
    model, x = mlp(nn), torch.randn(6, 2, 4)
    loss(model(x)).backward()
    before = [p.grad.clone() for p in model.parameters()]
    run(model, x)
    assert all(torch.equal(p.grad, 2 * g) for p, g in zip(model.parameters(), before, strict=True))
    found, done = factors(kfac)
    a, g = np.c_[x.reshape(12, 4), np.ones(12)], model(x).detach().cos().reshape(12, 3).numpy()
    assert relative(found["0/A"], a.T @ a / 12) < 1e-14
    assert relative(found["2/G"], g.T @ g / 6) < 1e-14
    assert all(row["gradient_error"] < 1e-14 for row in done.rows)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_changes_nothing(torch, nn, kfac, reentrant):
    from torch.utils.checkpoint import checkpoint

    model, x = mlp(nn), torch.randn(6, 2, 4, requires_grad=True)
    saved = []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        with kfac_cli.torch.record(model, "r.h5", grad_scale=6) as recording:
            for batch in (x, 2 * x):
                loss(forward(batch)).backward()
        saved.append(load_h5("r.h5"))
        assert not recording.skipped
    assert kfac_cli.compare(*saved, atol=0).passed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast_is_judged_at_its_own_precision(torch, nn, kfac, dtype):
    model, x = mlp(nn).float(), torch.randn(16, 4).float()
    with torch.autocast("cpu", getattr(torch, dtype)):
        run(model, x)
    assert all(1e-6 < row["gradient_error"] < 2e-2 for row in factors(kfac)[1].rows)


def test_an_exception_leaves_no_hook_and_no_file(torch, nn):
    model = mlp(nn)

    def fail():
        with kfac_cli.torch.record(model, "r.h5", grad_scale=1):
            model(torch.randn(2, 4)).sum().backward()
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert not hooks(model)
    assert not os.listdir()


def test_what_is_not_recorded_is_named_with_the_reason(torch, nn, kfac):
    def forward(self, x):
        h = self.twice(self.twice(self.ids(x) + self.places(torch.arange(x.shape[1]))))
        self.aside(h)
        return self.head(self.norm(self.attention(h, h, h)[0]))

    model = custom(
        nn,
        forward,
        ids=nn.Embedding(7, 4),
        places=nn.Embedding(5, 4),
        twice=nn.Linear(4, 4),
        aside=nn.Linear(4, 4),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
        norm=nn.LayerNorm(4),
        head=nn.Linear(4, 7, bias=False),
    )
    model.head.weight = model.ids.weight
    with pytest.warns(UserWarning, match="attention.out_proj: its hooks never ran"):
        recording = run(model, torch.randint(7, (5, 5)))
    words = {"places": "shared by all", "twice": "more than once", "aside": "no gradient"}
    words |= {"attention": "not a type", "attention.out_proj": "never ran", "norm": "norms=True"}
    assert {name: words[name] in why for name, why in recording.skipped.items()} == dict.fromkeys(
        words, True
    )
    done = factors(kfac)[1]
    assert {item["name"] for item in done.json["skipped"]} == set(words)
    assert "head: it is tied to ids" in done.err


def test_a_weight_that_is_used_again_without_its_module_shows_in_factors(torch, nn, kfac):
    run(
        custom(nn, lambda self, x: self.fc(x) @ self.fc.weight, fc=nn.Linear(3, 3)),
        torch.randn(4, 3),
    )
    done = kfac("factors r.h5")
    assert done.code == 1
    assert "used elsewhere" in done.err


@pytest.mark.parametrize("sign", ["grad_scale", "mask", "keyword", "batch_first"])
def test_the_sequence_axis_may_come_first(torch, nn, kfac, sign):
    model, x = mlp(nn), torch.randn(6, 3, 4)
    if sign == "batch_first":
        model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 5, 0.0), nn.Linear(4, 2))
    options = {"mask": {"mask": torch.ones(3, 6)}, "keyword": {"sequence_first": "*"}}.get(sign, {})
    with kfac_cli.torch.record(
        model, "r.h5", grad_scale=3 if sign == "grad_scale" else 1, **options
    ):
        model(x).sin().sum().backward()
    assert {(row["examples"], row["locations"]) for row in factors(kfac)[1].rows} == {(3, 6)}


def test_a_width_that_equals_grad_scale_is_no_sign_of_a_sequence(torch, nn, kfac):
    model = mlp(nn)
    with kfac_cli.torch.record(model, "r.h5", grad_scale=4) as recording:
        model(torch.randn(6, 4)).sum().backward()
    assert not recording.notes


def test_flattened_tokens_are_given_back_to_their_examples(torch, nn, kfac):
    model = custom(nn, lambda self, x: self.fc(x.flatten(0, 1)).view(6, 2, 3), fc=nn.Linear(4, 3))
    assert "N * T" in run(model, torch.randn(6, 2, 4)).notes["fc"]
    assert factors(kfac)[1].rows[0]["examples"] == 6


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_further_passes_add_their_examples_whatever_their_length(torch, nn, kfac, kind):
    model = nn.Linear(2, 3) if kind == "linear" else nn.Conv1d(2, 3, 3, stride=2, padding=1)
    batches = [torch.randn(n, 2, t) for n, t in ((3, 5), (2, 8), (4, 3))]
    batches = [x.mT for x in batches] if kind == "linear" else batches
    sums = []
    for x in batches:
        run(model, x)
        sums.append(factors(kfac, "--normalize none")[0])
    with kfac_cli.torch.record(model, "r.h5", grad_scale=1) as recording:
        for x in batches:
            recording.next(grad_scale=len(x))
            loss(model(x)).backward()
    found, done = factors(kfac, "--normalize none")
    assert all(relative(x, sum(one[name] for one in sums)) < 1e-14 for name, x in found.items())
    assert done.rows[0]["gradient_error"] < 1e-14


def test_a_mask_drops_the_padding(torch, nn, kfac):
    model, x, mask = mlp(nn), torch.randn(3, 5, 4), torch.ones(3, 5).tril(2).bool()
    with kfac_cli.torch.record(model, "r.h5", grad_scale=mask.sum(), mask=mask):
        model(x)[mask].sin().sum(-1).mean().backward()
    found, done = factors(kfac)
    g = model(x)[mask].detach().cos().numpy()
    assert relative(found["2/G"], g.T @ g / 3) < 1e-14
    assert done.rows[0]["samples"] == 12
    assert "warning" not in done.err


@pytest.mark.parametrize(("masked", "size"), [(True, 3), (False, 2)])
def test_a_further_pass_may_need_next(torch, nn, masked, size):
    model, mask = mlp(nn), torch.ones(3, 2) if masked else None

    def two():
        with kfac_cli.torch.record(model, "r.h5", grad_scale=3, mask=mask):
            for n in (3, size):
                loss(model(torch.randn(n, 2, 4))).backward()

    with pytest.raises(kfac_cli.InvalidParameterError, match=r"recording\.next"):
        two()


def test_a_second_backward_is_named_and_an_evaluation_is_passed_over(torch, nn):
    model, x = mlp(nn), torch.randn(3, 4)
    with kfac_cli.torch.record(model, "r.h5", grad_scale=3) as recording:
        hidden = model[0](x)
        loss(hidden).backward(retain_graph=True)
        loss(hidden).backward()
        loss(model[2](torch.randn(3, 5))).backward()
        with torch.no_grad():
            model(x[:2])
    assert [*recording.skipped] == ["0"]
    assert len(load_h5("r.h5")["2/input"]) == 3


def test_a_computed_weight_is_not_computed_again(torch, nn, kfac):
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    twin = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    twin.load_state_dict(model.state_dict())
    twin(x := torch.randn(5, 4))
    assert "computed" in run(model, x).notes["model"]
    assert kfac_cli.compare(model.state_dict(), twin.state_dict(), atol=0).passed


def test_bad_arguments_are_refused_and_only_a_recording_is_replaced(torch, nn):
    model, x = mlp(nn), torch.randn(3, 4)
    for options, words in (({"select": "fc"}, "no module matches"), ({"mask": x}, "1 for a real")):
        with pytest.raises(kfac_cli.KfacError, match=words):
            run(model, x, **options)
    with (
        pytest.raises(kfac_cli.NothingFoundError, match="backward inside"),
        kfac_cli.torch.record(model, "r.h5", grad_scale=1),
    ):
        model(x)
    save_h5("r.h5", {"precious": np.ones(2)})
    with pytest.raises(kfac_cli.OutputError, match="force=True"):
        run(model, x)
    assert [*load_h5("r.h5")] == ["precious"]
    run(model, x, force=True, select=["0", "2"], exclude="2")
    assert {name[0] for name in load_h5("r.h5")} == {"0"}
    assert [path.name for path in Path().iterdir()] == ["r.h5"]


def test_pytorch_is_imported_only_for_the_recorder():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import inspect, kfac_cli; inspect.getmembers(kfac_cli); print('fine'); kfac_cli.torch"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "fine\n"
    assert "kfac-cli[torch]" in done.stderr


def test_the_worked_example_of_the_docs_gives_the_numbers_that_it_states(torch, kfac):
    page = (ROOT / "docs" / "recording.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    stated = re.search(r"gives A = (\d+) and G = (\d+)", page).groups()
    exec(code, {"torch": torch, "kfac_cli": kfac_cli})
    rows = kfac("factors step.h5 --json").rows
    assert [row["trace"] for row in rows] == [float(number) for number in stated]
