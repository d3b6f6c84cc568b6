"""The note on dropout, against whether two forward passes really differ."""

import pytest

import kfac_cli
from tests.support import relative
from tests.torch.support import custom, gram, recorded, sums, watch


def attention(nn, rate):
    inner = nn.MultiheadAttention(4, 1, dropout=rate, batch_first=True)
    return custom(nn, lambda self, x: self.inner(x, x, x)[0], inner=inner)


MIDDLES = {
    "on": lambda nn: nn.Dropout(0.5),
    "by channel": lambda nn: nn.Dropout1d(0.5),
    "in attention": lambda nn: attention(nn, 0.5),
    "in eval mode": lambda nn: nn.Dropout(0.5).eval(),
    "rate 0": lambda nn: nn.Dropout(0),
    "never called": lambda nn: custom(nn, lambda self, x: x, unused=nn.Dropout(0.5)),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_every_module_gets_a_note_if_two_passes_differ(torch, nn, middle):
    model = nn.Sequential(nn.Linear(2, 4), MIDDLES[middle](nn), nn.Linear(4, 2))
    x, y = torch.randn(5, 3, 2), torch.randn(5, 3, 2)
    differs = not torch.equal(model(x), model(x))
    recording = recorded(model, x, y, "mse", "empirical")
    noted = {name for name, note in recording.notes.items() if "dropout was on in 1" in note}
    assert noted == ({"0", "2"} if differs else set())
    assert ("model.eval()" in str(kfac_cli.factors(recording))) == differs
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_it_warns_and_the_same_seed_gives_the_recorded_pass(torch, nn):
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 2, bias=False))
    x, y = torch.randn(5, 4), torch.randint(2, (5,))
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="dropout was on in 0"):
        recording = recorded(model, x, y)
    torch.manual_seed(0)
    _, seen = watch(model, lambda: model(x))
    assert relative(sums(recording)["1/A"], gram(seen["1"][0])) < 1e-12
