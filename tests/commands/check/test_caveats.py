from kfac_cli.commands.check.caveats import WHY_PARTIAL, WHY_SKIPPED
from kfac_cli.numerics.derived.verdicts import Partial, Skip


def test_every_caveat_has_its_sentence():
    assert set(WHY_PARTIAL) == set(Partial)
    assert set(WHY_SKIPPED) == set(Skip)
