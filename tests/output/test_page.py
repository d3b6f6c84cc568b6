"""A page or a picture replaces nothing that the user would miss."""

import os
from pathlib import Path

import numpy as np
import pytest

import kfac_cli as k
from tests.support import save_h5, save_run, training

COMMANDS = ["check f.h5", "history run"]


@pytest.fixture(autouse=True)
def sources(kfac):
    save_h5("f.h5", {"A": np.eye(2)})
    save_run("run", training(stop=30))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", ["index.html", "notes.txt"])
def test_the_user_s_own_file_is_replaced_only_by_force(kfac, command, name):
    own = "<!doctype html><title>kfac check: my notes</title>"
    Path(name).write_text(own)
    assert kfac(f"{command} --html {name}").refused(name, "--force")
    assert Path(name).read_text() == own
    assert kfac(f"{command} --html {name} --force").code == 0
    assert "<style>" in Path(name).read_text()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", ["report.html", "run/report.html"])
def test_an_earlier_page_is_replaced(kfac, command, name):
    start_of_0_2_0 = '<link rel="icon" href="data:,">\n<title>kfac history: failed</title>'
    Path(name).write_text(start_of_0_2_0)
    for _ in range(2):
        assert kfac(f"{command} --html {name}").code == 0
        assert ": passed</title>" in Path(name).read_text()


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "target"),
    [
        ("check f.h5 --html link.html", "f.h5"),
        ("check f.h5:A --html link.html", "f.h5"),
        ("check f.h5 --config c.toml --html link.html", "c.toml"),
        ("check f.h5 --names names --html link.html", "names"),
        ("check run --html link.html", "run/step_10.pkl"),
        ("history run --html link.html", "run/step_10.pkl"),
        ("history run/step_*.pkl --html link.html", "run/step_10.pkl"),
        ("spectrum f.h5 --plot link.png", "f.h5"),
    ],
)
def test_an_input_is_never_replaced(kfac, link, line, target):
    Path("c.toml").write_text("[tool.kfac]")
    Path("names").write_text("fc")
    before = Path(target).read_bytes()
    link(target, line.split()[-1])
    assert kfac(line).code == 2
    assert kfac(line, "--force").refused("never replaced")
    assert Path(target).read_bytes() == before


def test_a_run_s_own_record_is_an_input(kfac):
    Path("run/trainer_state.json").write_text("{}")
    assert kfac("history run --force --html run/trainer_state.json").refused("is an input")


def test_the_keyword():
    Path("index.html").write_text("mine")
    with pytest.raises(k.OutputError, match="force=True"):
        k.check("f.h5", html="index.html")
    assert k.check("f.h5", html="index.html", force=True)
