from pathlib import Path

from tests.support import gram, save_h5, save_run, training


def test_check_says_above_its_verdict_what_was_switched_off_or_left_out(kfac):
    save_h5("f.h5", {"fc1/A": gram(3), "fc1/G": 0 * gram(3), "fc2/A": gram(3), "fc2/G": gram(2)})
    Path("c.toml").write_text(
        '[[tool.kfac.overrides]]\nselect = "fc1*"\nignore = ["flat", "zero"]\n'
    )
    *_, everywhere, in_places, globs, verdict = kfac(
        "check f.h5 --ignore zero --exclude fc2* --config c.toml"
    ).out.splitlines()
    assert everywhere == "These rules were switched off: zero."
    assert in_places == "The config switches these rules off for some layers: flat."
    assert globs == "Only part of each source was judged, by --exclude fc2*."
    assert verdict.startswith("Passed")


def test_history_does_not_clear_a_checkpoint_that_it_could_not_read(kfac):
    save_run("run", training())
    last = Path("run/step_80.pkl")
    last.write_bytes(last.read_bytes()[:500])
    answer = kfac("history run")
    assert answer.code == 2
    assert answer.out.startswith("No error was found in what could be read. Last good: step 70")
