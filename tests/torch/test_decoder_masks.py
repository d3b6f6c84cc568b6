"""A decoder that is given no mask, against each example run alone with no padding."""

import pytest

import kfac_cli
from tests.support import relative
from tests.torch.support import custom, gram, recorded, sums, watch

SOURCE_LENGTHS = 5, 2, 3
TARGET_LENGTHS = 1, 4, 3
DECODER = "decoder.query", "decoder.own_key", "decoder.key", "head"


def translator(torch, nn, is_causal=True):
    def attend(queries, keys, allowed):
        return (queries @ keys.mT).masked_fill(~allowed, -torch.inf).softmax(-1) @ keys

    def decode(self, y, memory, source):
        allowed = torch.ones(y.shape[1], y.shape[1], dtype=torch.bool)
        y = y + attend(self.query(y), self.own_key(y), allowed.tril() if is_causal else allowed)
        return y + attend(y, self.key(memory), source[:, None])

    def forward(self, x, y, attention_mask=None, labels=None):
        source = torch.ones(x.shape[:2]) if attention_mask is None else attention_mask
        return self.head(self.decoder(y, self.encoder(x), source > 0))

    names = "query", "own_key", "key"
    decoder = custom(nn, decode, **{name: nn.Linear(3, 3, bias=False) for name in names})
    encoder, head = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    return custom(nn, forward, encoder=encoder, decoder=decoder, head=head)


def batch(torch):
    """Return sources [3, 5, 3], their mask, the decoder's inputs [3, 5, 3], and labels [3, 5]."""
    source = torch.arange(5) < torch.tensor(SOURCE_LENGTHS)[:, None]
    labels = torch.randint(3, (3, 5))
    labels[torch.arange(5) >= torch.tensor(TARGET_LENGTHS)[:, None]] = -100
    labels[1:, 0] = labels[1, 2] = -100  # a prompt and a gap, which later tokens attend to
    return torch.randn(3, 5, 3), source.long(), torch.randn(3, 5, 3), labels


def unpadded(torch, model, x, y, labels, source_lengths=SOURCE_LENGTHS):
    """Return the sums A and G over the examples, each cut to its length and run alone."""
    expected = {}
    for n, (s, t) in enumerate(zip(source_lengths, TARGET_LENGTHS, strict=True)):
        outputs, seen = watch(model, lambda n=n, s=s, t=t: model(x[[n], :s], y[[n], :t]))
        loss = torch.nn.functional.cross_entropy(outputs[0], labels[n, :t], reduction="sum")
        for name, (inputs, output) in seen.items():
            (grad,) = torch.autograd.grad(loss, output, retain_graph=True)
            for key, rows in ((f"{name}/A", inputs), (f"{name}/G", grad)):
                expected[key] = expected.get(key, 0) + gram(rows)
    return expected


def record(model, run, targets, **options):
    with kfac_cli.torch.record(model, **options) as recording:
        recording.backward(run(), targets, loss="cross-entropy", fisher="empirical")
    return recording


def assert_gives(recording, expected):
    assert recording.notes == {}
    for key, values in sums(recording).items():
        assert relative(values, expected[key]) < 1e-12, key


VIEWS = {
    "whole": lambda values, labels: values,
    "flat": lambda values, labels: values.flatten(0, 1),
    "sequence first": lambda values, labels: values.transpose(0, 1),
    "cut": lambda values, labels: values[:, :-1],
    "picked": lambda values, labels: values[labels != -100],
}


@pytest.mark.parametrize("gives_labels", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_the_targets_show_the_decoder_s_padding(torch, nn, view, gives_labels):
    model, (x, source, y, labels) = translator(torch, nn), batch(torch)

    def run():
        return VIEWS[view](model(x, y, source, labels if gives_labels else None), labels)

    recording = record(model, run, VIEWS[view](labels, labels))
    assert len(sums(recording)) == 10
    assert_gives(recording, unpadded(torch, model, x, y, labels))


def test_it_needs_no_mask_of_the_encoder(torch, nn):
    model, (x, _, y, labels) = translator(torch, nn), batch(torch)
    expected = unpadded(torch, model, x, y, labels, source_lengths=(5, 5, 5))
    assert_gives(record(model, lambda: model(x, y), labels), expected)


@pytest.mark.parametrize("name", DECODER)
def test_a_module_alone_has_the_same_mask(torch, nn, name):
    # The query of a sequence's first position gets no gradient, and yet is real.
    model, (x, source, y, labels) = translator(torch, nn), batch(torch)
    recording = record(model, lambda: model(x, y, source), labels, select=name)
    assert_gives(recording, unpadded(torch, model, x, y, labels))


@pytest.mark.parametrize("gives_labels", [False, True])
def test_a_later_position_that_is_attended_to_is_no_padding(torch, nn, gives_labels):
    model, (x, source, y, labels) = translator(torch, nn, is_causal=False), batch(torch)
    recording = record(model, lambda: model(x, y, source, labels if gives_labels else None), labels)
    assert relative(sums(recording)["decoder.own_key/A"], gram(y)) < 1e-12


def test_a_batch_norm_s_gradient_does_not_make_padding_real(torch, nn):
    def decode(self, y):
        return self.norm(self.first(y).mT).mT

    decoder = custom(nn, decode, first=nn.Linear(3, 3, bias=False), norm=nn.BatchNorm1d(3))
    model = custom(nn, lambda self, y: self.decoder(y), encoder=nn.Identity(), decoder=decoder)
    _, _, y, labels = batch(torch)
    real = torch.cat([y[n, :length] for n, length in enumerate(TARGET_LENGTHS)])
    found = sums(record(model, lambda: model(y), labels))
    assert relative(found["decoder.first/A"], gram(real)) < 1e-12


def test_a_mask_that_is_given_stands(torch, nn):
    model, (x, source, y, labels) = translator(torch, nn), batch(torch)
    recording = record(model, lambda: model(x, y, source), labels, mask={"*.query": None})
    assert relative(sums(recording)["decoder.query/A"], gram(y)) < 1e-12


def test_padding_that_cannot_be_found_gets_a_note(torch, nn):
    model, (x, _, y, labels) = translator(torch, nn), batch(torch)
    recording = record(model, lambda: model(x, y)[:, :-1], labels[:, :-1], select="*.query")
    assert "all its positions count" in recording.notes["decoder.query"]


def test_an_image_s_unlabelled_pixels_are_no_padding(torch, nn):
    def forward(self, x):
        return self.decoder(self.encoder(x))

    model = custom(nn, forward, encoder=nn.Identity(), decoder=nn.Linear(2, 3, bias=False))
    x, labels = torch.randn(2, 4, 4, 2), torch.randint(3, (2, 4, 4))
    labels[:, 2:] = -100
    recording = recorded(model, x, labels, fisher="empirical")
    assert recording.notes == {}
    assert relative(sums(recording)["decoder/A"], gram(x)) < 1e-12
