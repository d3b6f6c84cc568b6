"""Each module's mask, against hooks; and norm layers, against each example's own gradient."""

import numpy as np
import pytest

import kfac_cli
from tests.support import relative
from tests.torch.support import custom, gram, recorded, sums, watch


def lengths(torch, *real):
    return (torch.arange(max(real)) < torch.tensor(real)[:, None]).long()


def test_the_attention_mask_is_used_unless_a_glob_gives_another(torch, nn):
    def forward(self, x, attention_mask=None):
        return self.b(self.a(x))

    inner = custom(nn, forward, a=nn.Linear(2, 3, bias=False), b=nn.Linear(3, 2, bias=False))
    model = custom(nn, lambda self, batch: self.inner(*batch), inner=inner)
    x, y, mask = torch.randn(2, 4, 2), torch.randn(2, 4, 2), lengths(torch, 4, 2)

    def samples(attention_mask, **options):
        recording = recorded(model, (x, attention_mask), y, "mse", **options)
        return [row["samples"] for row in kfac_cli.factors(recording).rows[::2]], recording.notes

    assert (
        relative(sums(recorded(model, (x, mask), y, "mse"))["inner.a/A"], gram(x[mask > 0])) < 1e-14
    )
    assert samples(mask) == ([6, 6], {})
    assert samples(mask, mask=lengths(torch, 4, 1))[0] == [5, 5]
    assert samples(mask, mask={"*": lengths(torch, 4, 3), "*.b": None})[0] == [7, 8]
    assert samples(mask, mask={"*.b": lengths(torch, 4, 3)})[0] == [6, 7]
    counts, notes = samples(torch.zeros(2, 1, 4, 4))
    assert counts == [8, 8]
    assert "attention_mask is not [N, T]" in notes["inner.a"]
    with pytest.raises(kfac_cli.NothingFoundError, match="mask's 'c'"):
        samples(mask, mask={"c": mask})


def translator(nn):
    def linear():
        return nn.Linear(3, 3, bias=False)

    def decode(self, y, memory):
        scores = self.query(y) @ self.key(memory).mT
        return scores.softmax(-1) @ self.value(memory)

    def forward(self, x, y, attention_mask=None, decoder_attention_mask=None, labels=None):
        return self.head(self.decoder(y, self.encoder(x)))

    adapted = nn.Sequential(linear(), linear())  # as a LoRA is, whose second half sees no memory
    decoder = custom(nn, decode, query=linear(), key=linear(), value=adapted)
    return custom(nn, forward, encoder=nn.Sequential(linear()), decoder=decoder, head=linear())


@pytest.mark.parametrize("way", ["arguments", "labels", "globs"])
def test_an_encoder_and_a_decoder_each_have_their_mask(torch, nn, way):
    model, x, y = translator(nn), torch.randn(2, 4, 3), torch.randn(2, 4, 3)
    source, target = lengths(torch, 4, 2), lengths(torch, 3, 4)
    labels = torch.randint(3, (2, 4)).masked_fill(target == 0, -100)
    labels[:, 0] = -100  # a prompt, which is no padding
    arguments = {
        "arguments": {"attention_mask": source, "decoder_attention_mask": target},
        "labels": {"attention_mask": source, "labels": labels},
    }.get(way, {})
    mask = {"*": target, "encoder.*": source} if way == "globs" else None
    with kfac_cli.torch.record(model, mask=mask) as recording:
        outputs, seen = watch(model, lambda: model(x, y, **arguments))
        recording.backward(outputs, labels, loss="cross-entropy", fisher="empirical")
    found = sums(recording)
    assert len(seen) == 6
    for name, (inputs, _) in seen.items():
        real = target if name in ("decoder.query", "head") else source
        assert relative(found[f"{name}/A"], gram(inputs[real > 0])) < 1e-14, name


def test_one_mask_for_an_encoder_and_a_decoder_is_refused(torch, nn):
    with pytest.raises(kfac_cli.InvalidParameterError, match=r'"encoder\.\*": encoder_mask'):
        recorded(translator(nn), None, None, mask=torch.ones(2, 4))


def of_hugging_face(torch, name, offset=0, centred=False, gain=1):
    def __init__(self):
        torch.nn.Module.__init__(self)
        self.weight = torch.nn.Parameter(torch.ones(4))
        self.variance_epsilon = 0.01

    def forward(self, x):
        if centred:
            x = x - x.mean(-1, keepdim=True)
        root = (x.square().mean(-1, keepdim=True) + self.variance_epsilon).sqrt()
        return gain * (offset + self.weight) * x / root

    return type(name, (torch.nn.Module,), {"__init__": __init__, "forward": forward})()


NORMS = {
    "BatchNorm1d": (lambda t: t.nn.BatchNorm1d(4).eval(), (4,)),
    "BatchNorm2d": (lambda t: t.nn.BatchNorm2d(4).eval(), (4, 2, 3)),
    "GroupNorm": (lambda t: t.nn.GroupNorm(2, 4), (4, 3)),
    "LayerNorm": (lambda t: t.nn.LayerNorm(4), (3, 4)),
    "LayerNorm over two axes": (lambda t: t.nn.LayerNorm((3, 4), bias=False), (3, 4)),
    "RMSNorm": (lambda t: t.nn.RMSNorm(4), (3, 4)),
    "Llama's": (lambda t: of_hugging_face(t, "LlamaRMSNorm"), (3, 4)),
    "Gemma's": (lambda t: of_hugging_face(t, "GemmaRMSNorm", offset=1), (3, 4)),
    "T5's": (lambda t: of_hugging_face(t, "T5LayerNorm"), (3, 4)),
    "Cohere's": (lambda t: of_hugging_face(t, "CohereLayerNorm", centred=True), (3, 4)),
}


@pytest.mark.parametrize("fisher", ["empirical", "exact"])
@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_s_curvature_is_that_of_each_example_s_gradients(torch, nn, kind, fisher):
    make, shape = NORMS[kind]
    norm, x, y = make(torch), torch.randn(5, *shape), torch.randn(5, 2)
    with torch.no_grad():
        for values in norm.state_dict().values():
            values.copy_(torch.rand(values.shape) + 0.5)
        norm.weight[0] = 0  # so that the output does not tell xhat
    model = nn.Sequential(norm, nn.Tanh(), nn.Flatten(), nn.Linear(x[0].numel(), 2))
    gradients = []
    for one, target in zip(x, y, strict=True):
        (outputs,) = model(one[None])
        terms = [(outputs - target).square().sum()] if fisher == "empirical" else 2**0.5 * outputs
        for term in terms:
            each = torch.autograd.grad(term, [*norm.parameters()], retain_graph=True)
            gradients.append(torch.stack([part.flatten() for part in each], dim=1))
    expected = np.einsum("nci,ncj->cij", gradients, gradients) / len(x)
    recording = recorded(model, x, y, "mse", fisher, norms=True)
    result = kfac_cli.factors(recording, ekfac=True)
    assert result.arrays["0/F"].shape == expected.shape
    assert relative(result.arrays["0/F"], expected) < 1e-12
    assert result.rows[0]["gradient_error"] < 1e-12
    assert [row["name"] for row in kfac_cli.fisher(recording).rows] == ["3"]


def test_a_batch_norm_in_training_takes_each_batch_s_moments_and_updates_its_own_once(torch, nn):
    norm, batches = nn.BatchNorm1d(2), [torch.randn(4, 2, 3), 5 + torch.randn(4, 2, 3)]
    gradients = []
    with kfac_cli.torch.record(norm, grad_scale=1, norms=True) as recording:
        for x in batches:
            xhat = norm(x)  # its scale is 1 and its shift 0
            xhat.sin().sum().backward()
            gradients += torch.stack([xhat.cos() * xhat, xhat.cos()], -1).sum(2).tolist()
    expected = np.einsum("nci,ncj->cij", gradients, gradients) / 8
    assert relative(kfac_cli.factors(recording).arrays["model/F"], expected) < 1e-12
    assert norm.num_batches_tracked == 2


def test_a_norm_leaves_out_padding_and_one_that_is_not_plain_is_named(torch, nn):
    model = nn.Sequential(nn.LayerNorm(4), of_hugging_face(torch, "OddRMSNorm", gain=3))
    x, y, mask = torch.randn(2, 4, 4), torch.randn(2, 4, 4), lengths(torch, 4, 2)
    recording = recorded(model, x, y, "mse", "empirical", norms=True, mask=mask)
    assert "not scale * xhat + shift" in recording.skipped["1"]
    each = [
        sums(recorded(model, x[[n], :t], y[[n], :t], "mse", "empirical", norms=True))["0/F"]
        for n, t in enumerate((4, 2))
    ]
    assert relative(sums(recording)["0/F"], np.mean(each, axis=0)) < 1e-13
