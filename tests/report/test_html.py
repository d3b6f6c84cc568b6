"""The page, in a browser: what it says, and that it can be read."""

import math
from pathlib import Path

import numpy as np
import pytest

import kfac_cli as k
from kfac_cli.commands.history.chart import thinned
from kfac_cli.report.chart import Line
from tests.support import DATA, ROOT, gram, noise, save_run, training, with_spectrum

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'
RUN = ROOT / "sample_data/run"
SICK = ROOT / "sample_data/sick.h5"
PHONE = {"width": 390, "height": 700}
# For each row of the map: its name, and the column and classes of each of its marks.
MARKS = """rows => rows.map(row => [
    row.querySelector('.label').textContent,
    [...row.querySelectorAll('.mark')].map(mark => [+mark.dataset.column, [...mark.classList]]),
])"""


def lane(page, title):
    return page.locator(".lane").filter(has=page.get_by_text(title, exact=True))


def plot(page, title):
    return page.locator(f".plot[aria-label='{title}']")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def box(locator):
    return locator.evaluate("node => node.getBoundingClientRect().toJSON()")


def middle(locator):
    return box(locator)["x"] + box(locator)["width"] / 2


def marks(page, selector):
    """The severity of each mark, by its row's name and its column."""
    rows = page.eval_on_selector_all(selector, MARKS)
    return {(name, column): classes[1] for name, own in rows for column, classes in own}


def with_loss(run):
    return [checkpoint | {"loss": 30 / step} for step, checkpoint in run.items()]


def spiky_run():
    """Six spikes of `fc0` that recover, and a blow-up of `fc2` at step 300."""
    run = training(stop=300)
    for step in range(60, 280, 40):
        held = run[step]["optimizer"]["state"][0]["block_0"]["shampoo"]
        held["factor_matrices"] = [1e4 * factor for factor in held["factor_matrices"]]
    run[300]["model"]["fc2.weight"] *= 100
    return run


def test_a_page_needs_no_network(kfac):
    assert kfac("check --html r.html", DATA / "soap/optimizer.pt").code == 0
    assert "http" not in Path("r.html").read_text().replace("http-equiv", "")


def test_a_result_gives_the_same_page_with_and_without_html(tmp_path):
    k.history(RUN, html=tmp_path / "r.html")
    assert k.history(RUN).to_html() == (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_long_log_keeps_its_spikes_and_its_checkpoints():
    values = [1.0] * 50_000
    values[12_345], values[23_456], values[34_567] = 9.0, 0.1, math.nan
    line = thinned(Line("loss", range(50_000), values), {777})
    assert len(line.steps) < 2100
    assert {0, 777, 12_345, 23_456, 34_567, 49_999} <= set(line.steps)


def test_bounds_are_not_passed_off_as_eigenvalues(browser):
    page = browser(k.check({"fc": {"A": np.eye(1000) + 0.01, "G": gram(3)}}, damping=1e-2))
    wide, narrow = texts(page, ".part")
    assert "Eigenvalues were not computed" in wide
    assert "Eigenvalues go from" in narrow


def test_each_factor_has_its_own_status(browser):
    page = browser(k.check(SICK, damping=1e-3))
    assert texts(page, ".part.error h3") == ["conv1/A"]
    assert "non-finite" in page.inner_text(".part.error")
    assert texts(page, ".part.ok h3") == ["conv1/G"]


@pytest.mark.parametrize(
    ("flags", "limit"),
    [("--ignore blow-up", "switched off: blow-up"), ("--exclude fc[12]*", "--exclude fc[12]*")],
)
def test_a_narrowed_pass_is_not_green(browser, kfac, flags, limit):
    answer = kfac(f"history {flags} --ignore stale --html r.html", RUN)
    page = browser("r.html")
    assert limit in answer.out
    assert limit in page.inner_text("header")
    assert page.inner_text("h1").startswith("Passed, with" if answer.code == 0 else "Failed")
    assert page.get_attribute("header", "class") != "ok"


def test_of_several_files_the_sick_one_is_named(browser, kfac):
    for rank, scale in enumerate([1, np.nan, 1]):
        np.savez(f"rank{rank}.npz", **{"fc/A": gram(3), "fc/G": scale * gram(2)})
    assert kfac("check rank?.npz --html r.html").code == 1
    page = browser("r.html")
    assert page.inner_text("h1") == "Failed: non-finite in rank1.npz:fc/G"
    assert texts(page, ".findings .place") == texts(page, ".part.error h3") == ["rank1.npz:fc/G"]
    assert marks(page, ".lane") == {("fc", 1): "error"}


def test_warnings_do_not_crowd_out_the_error(browser):
    result = k.history(*spiky_run().values())
    assert [finding.severity for finding in result.findings] == ["warning"] * 6 + ["error"]
    page = browser(result)
    assert page.inner_text("h1") == "Failed: blow-up in fc2.weight at step 300"
    assert page.locator(".findings li").first.get_attribute("class") == "error"
    assert page.inner_text("#detail h2") == "fc2.weight"


def test_a_follower_is_not_marked_as_the_culprit(browser):
    page = browser(k.history(RUN))
    assert page.inner_text("#detail h2") == "fc2.weight"
    assert set(lane(page, "fc2.weight").locator(".mark").all_text_contents()) == {"✕"}
    assert set(lane(page, "fc1.weight").locator(".mark").all_text_contents()) == {"○"}
    lane(page, "fc1.weight").click()
    assert "Followed fc2.weight" in page.inner_text("#detail")
    assert "6.8x" not in page.inner_text("#detail")


def test_a_negative_range_goes_below_zero(browser):
    page = browser(k.check({"fc": {"A": with_spectrum([-3, 1, 5]), "G": gram(4, samples=2)}}))
    part = page.locator(".part.error")
    assert "from -3 to 5" in part.inner_text()
    bar, floor = box(part.locator(".bar")), box(part.locator(".noise"))
    assert floor["left"] - bar["left"] > bar["width"] / 3
    assert page.locator(".negative").count() == 1  # the singular G has none


def test_nan_and_missing_values_have_no_height(browser):
    page = browser(k.history(*training("non-finite").values()))
    # Steps 10 to 40 are finite, and step 10 has nothing before it to have changed from.
    assert plot(page, "weight norm").locator(".dot").count() == 4
    assert plot(page, "weight norm").locator(".non-finite").all_text_contents() == ["NaN"]
    assert plot(page, "change of factors").locator(".dot").count() == 3
    assert plot(page, "weight norm").locator(".value").inner_text() == "NaN"


@pytest.mark.parametrize(
    ("line", "code", "headline", "tone", "reason"),
    [
        ("history whole", 0, "Passed", "ok", "Last good: step 80"),
        ("history cut", 2, "Incomplete", "error", "step_80.pkl"),
        ("history spiky --strict", 1, "Failed under --strict: blow-up", "error", "6 warnings"),
        ("history whole/step_10.pkl", 0, "Passed, with limits", "warning", "one checkpoint"),
    ],
)
def test_the_headline_agrees_with_the_exit_code(browser, kfac, line, code, headline, tone, reason):
    save_run("whole", training())
    save_run("cut", training())
    Path("cut/step_80.pkl").write_bytes(Path("whole/step_80.pkl").read_bytes()[:500])
    save_run("spiky", {step: saved for step, saved in spiky_run().items() if step < 300})
    assert kfac(f"{line} --html r.html").code == code
    page = browser("r.html")
    assert page.inner_text("h1").startswith(headline)
    assert page.get_attribute("header", "class") == tone
    assert reason in page.inner_text("header")


@pytest.mark.parametrize("fault", ["blow-up", "non-finite", "frozen", "restarted", "spike", None])
def test_every_mark_of_a_run_is_in_the_json(browser, fault):
    run = training(fault).values()
    page = browser(k.history(*run))
    steps = list(range(10, 90, 10))
    for selector, layers in (("#checkpoints", False), (".lane", True)):
        rows = k.history(*run, layers=layers).to_dict()["rows"]
        expected = {
            (row.get("layer", "checkpoints"), steps.index(row["step"])): row["status"]
            for row in rows
            if row["status"] != "ok"
        }
        assert marks(page, selector) == expected
        assert bool(expected) == bool(fault)


def test_every_status_of_a_check_is_in_the_json(browser):
    result = k.check(SICK, damping=1e-3, max_condition=100)
    page = browser(result)
    shown = {}
    for button in page.locator(".lane").all():
        button.click()
        for status in ("ok", "warning", "error"):
            shown |= dict.fromkeys(texts(page, f".part.{status} h3"), status)
    rows = result.to_dict()["rows"]
    assert shown == {row["name"]: row["status"] for row in rows}
    assert marks(page, ".lane") == {(x["layer"], 0): "error" for x in rows if x["status"] != "ok"}


@pytest.mark.parametrize("width", [390, 1200])
def test_everything_stands_on_one_axis(browser, width):
    run = training("blow-up", layers=30)
    del run[20], run[60]
    for step, checkpoint in run.items():
        # A long name widens the labels.
        checkpoint["model"]["encoder.block.12.output.weight"] = np.full(
            (2, 2), np.nan if step == 80 else step
        )
    for step in (50, 70, 80):
        run[step]["optimizer"]["param_groups"][0]["lr"] = 5.0
    result = k.history(*with_loss(run))
    assert (result.first_bad, result.last_good) == (50, 40)
    page = browser(result, viewport={"width": width, "height": 700})
    # Step 50 is the fourth checkpoint, and lies half way between the ticks of steps 40 and 60.
    ticks = {x: middle(page.locator("#axis").get_by_text(x, exact=True)) for x in ("40", "60")}
    at_50 = [
        plot(page, "loss").locator(".dot").nth(3),
        page.locator("#overview .plot[aria-label='learning rate'] .dot").nth(3),
        page.locator("#changes .change"),
        lane(page, "fc1.weight").locator(".mark").first,
        plot(page, "weight norm").locator(".dot").nth(3),
    ]
    assert list(map(middle, at_50)) == pytest.approx([sum(ticks.values()) / 2] * 5, abs=1.5)
    assert middle(plot(page, "loss").locator(".guide")) == pytest.approx(ticks["40"], abs=1.5)
    assert "last good 40" in page.text_content("#axis")


def test_values_are_read_out_on_hover_tap_and_focus(browser):
    page = browser(k.history(*with_loss(training())), has_touch=True)
    loss = plot(page, "loss")
    loss.locator(".dot").nth(1).hover(force=True)
    assert loss.locator(".value").inner_text() == "1.5"
    loss.locator(".dot").nth(4).tap(force=True)
    assert loss.locator(".value").inner_text() == "0.6"
    lane(page, "fc0.weight").focus()
    page.keyboard.press("ArrowRight")
    assert loss.locator(".value").inner_text() == "0.5"
    assert page.inner_text("#readout") == "Step 60: no finding. fc0.weight: no finding."


def test_the_numbers_stay_open_keep_their_header_and_are_rounded_once(browser):
    run = training(every=2)
    for checkpoint in run.values():
        weight = checkpoint["model"]["fc1.weight"]
        weight *= 105482 / np.linalg.norm(weight)
    page = browser(k.history(*run.values()))
    page.click("#numbers summary")
    lane(page, "fc1.weight").click()
    assert page.locator("#numbers td").nth(1).inner_text() == "105482"
    frame = page.locator("#numbers > div")
    assert frame.evaluate("node => { node.scrollTop = 300; return node.scrollTop; }") == 300
    assert box(page.locator("th").first)["top"] == pytest.approx(box(frame)["top"], abs=1)


def test_the_filter(browser):
    layers = {name: {"A": gram(3), "G": gram(2)} for name in ("a", "block.fc1", "fc1")}
    page = browser(k.check(layers))
    for text, count in (("fc1", "4 of 6 arrays"), ("fc1/G", "2 of 6 arrays")):
        page.fill("#filter", "a")
        page.fill("#filter", text)
        assert (page.inner_text("#detail h2"), page.inner_text("#count")) == ("fc1", count)
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.textContent") == "fc1"
    page.fill("#filter", "nothing")
    assert page.inner_text("#detail") == "No layer matches."


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_wide_run_on_a_phone_by_keyboard(browser, scheme):
    run = training(layers=300, stop=50)
    run[50]["model"]["fc217.weight"] *= 100
    page = browser(k.history(*run.values()), color_scheme=scheme, viewport=PHONE)
    frame, culprit = box(page.locator("#map")), box(lane(page, "fc217.weight"))
    assert frame["top"] < culprit["top"] < culprit["bottom"] < frame["bottom"]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.inner_text("#count") == "300 of 300 layers"
    page.focus("#filter")
    page.keyboard.type("FC29")
    assert page.inner_text("#count") == "11 of 300 layers"
    for key in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h2") == "fc290.weight"


def test_a_marked_bias_is_not_counted_as_a_layer(browser):
    run = training()
    for step, checkpoint in run.items():
        checkpoint["model"]["fc0.bias"] = noise(6, seed=step) * (np.nan if step == 80 else 1)
    page = browser(k.history(*run.values()))
    assert "Checked 3 layers" in page.inner_text("header")
    assert page.inner_text("#count") == "3 of 3 layers, and 1 other parameter with a mark"


def test_names_stay_text(browser):
    source = {HOSTILE: {"A": gram(3), "G": 0 * gram(3)}, "fc": {"A": gram(4), "G": gram(2)}}
    page = browser(k.check(source, damping=1e-3))
    assert (page.inner_text("#detail h2"), page.locator("img").count()) == (HOSTILE, 0)
    assert HOSTILE in page.inner_text(".findings")
    page.get_by_role("button", name="fc", exact=True).click()
    assert page.locator("#detail .damping").count() == 2


def test_names_stay_whole(browser):
    names = ["a\u200db.weight", "enc/fc.weight", "c\u202ed.weight"]
    run = training("blow-up")
    for checkpoint in run.values():
        checkpoint["model"] = dict(zip(names, checkpoint["model"].values(), strict=True))
        checkpoint["optimizer"]["param_groups"][0]["param_names"] = names
    page = browser(k.history(*run.values()))
    # A character that reverses the text after it is still spelt out.
    assert texts(page, ".lane .label") == [*names[:2], "c\\u202ed.weight"]


def test_a_finding_unfolds_to_its_explanation_and_leads_to_its_layer(browser, kfac):
    page = browser(k.check(SICK, damping=1e-3))
    finding = page.locator(".findings li").nth(1)
    finding.locator("summary").click()
    unfolded = " ".join(finding.locator(".explanation").inner_text().split())
    (explained,) = kfac("explain zero --json").json["rows"]
    for part in ("summary", "tests", "why", "example", "remedy"):
        assert " ".join(explained[part].replace("`", "").split()) in unfolded
    finding.locator("a").click()
    assert page.inner_text("#detail h2") == "fc1"
