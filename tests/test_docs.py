"""Runs every `sh` block that uses kfac, and holds every `console` block to its printed output."""

import os
import re
import shutil
import subprocess
import sys
import types
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import kfac_cli
from kfac_cli.cli.app import COMMANDS, MATRIX_COMMANDS
from kfac_cli.commands.explain.registry import topics
from kfac_cli.options.config_file import KEYS, OVERRIDE_KEYS
from kfac_cli.sources.layouts import known as layouts
from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def blocks(page, kinds):
    return re.findall(rf"^```({kinds})\n(.*?)^```", page.read_text(), re.M | re.S)


def words(text):
    """Numbers as numbers and no rules, since rounding noise differs from machine to machine."""
    return [
        float(w) if re.fullmatch(r"-?\d+(\.\d*)?(e[+-]\d+)?", w) else w
        for w in text.replace("─", "").split()
    ]


def near(word):
    return word if isinstance(word, str) else pytest.approx(word, rel=2e-3, abs=1e-6)


@pytest.fixture
def bash(tmp_path, request):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "COLUMNS": "80", "PYTHONUNBUFFERED": "1"}

    def run(script):
        if "--scheduler" in script:
            address = request.getfixturevalue("cluster").scheduler_address
            script = re.sub(r"tcp://\S+", address, script)
        return subprocess.run(
            ["bash", "-eo", "pipefail", "-c", f"exec 2>&1\n{script}"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, bash, tmp_path):
    for kind, text in blocks(page, "sh|console|toml|yaml"):
        if kind == "toml":
            (tmp_path / "kfac.toml").write_text(text)
        elif kind == "console":
            code = 0
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                if command == "echo $?":
                    assert int(shown) == code
                    code = 0
                    continue
                assert code == 0, "An example that does not exit 0 must show its exit code."
                result = bash(command)
                code = result.returncode
                assert words(result.stdout) == [near(word) for word in words(shown)]
            assert code == 0, "An example that does not exit 0 must show its exit code."
        else:
            if kind == "yaml":
                text = "\n".join(re.findall(r"run: (kfac .*)", text))
            # Setting up is left to .ci/run; what follows it on the line is run here.
            text = re.sub(r"^python3 -m venv .* \.venv/bin/(?=kfac )", "", text, flags=re.M)
            if re.search(r"(^|[ (])kfac ", text, re.M):
                result = bash(text)
                assert result.returncode == 0, result.stdout


def test_python_examples():
    examples = [t for page in PAGES for _, t in blocks(page, "python") if "import kfac_cli" in t]
    assert examples
    for text in examples:
        subprocess.run([sys.executable, "-c", text], cwd=ROOT, check=True)


def test_docs_cover_every_command():
    reference = (ROOT / "docs" / "commands.md").read_text()
    for name in [*COMMANDS, *(f"matrix {name}" for name in MATRIX_COMMANDS)]:
        assert f"kfac {name} " in reference


@pytest.mark.parametrize(("command", "page"), [("check", "rules.md"), ("history", "history.md")])
def test_the_tables_of_rules_are_the_registry_s(command, page):
    text = (ROOT / "docs" / page).read_text()
    listed = re.findall(r"^\| `([a-z-]+)` \| (error|warning) \|", text, re.M)
    assert listed == [(x.name, x.severity) for x in topics() if x.command == command]


def test_the_table_of_config_keys_is_what_a_config_takes():
    text = (ROOT / "docs" / "ci.md").read_text()

    def keys_in(row):
        (cell,) = re.findall(rf"^\| {re.escape(row)} \|(.*)\|$", text, re.M)
        return set(re.findall(r"`([a-z-]+)`", cell))

    assert keys_in("In `[tool.kfac]` or an override") == set(OVERRIDE_KEYS)
    assert keys_in("Only in `[tool.kfac]`") == set(KEYS) - set(OVERRIDE_KEYS)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_the_example_layout_works(monkeypatch):
    ((_, text),) = blocks(ROOT / "docs" / "layouts.md", "python")
    exec(text, vars(layout := types.ModuleType("summed")))
    monkeypatch.setattr(layouts, "IN_OBJECTS", [*layouts.IN_OBJECTS, layout])
    sums = {"inputs": 8 * np.eye(2), "outputs": 4 * np.eye(3), "n": 4}
    loaded = kfac_cli.load({"run": {"version": 2, "curvature": {"fc1": sums}}})
    assert {name: m.trace() for name, m in loaded.items()} == {"fc1/A": 4, "fc1/G": 3}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", ["walkthrough.md", "recording.md"])
def test_the_recorder_s_examples_work(torch, kfac, page):
    class Causal(torch.nn.Sequential):
        def forward(self, input_ids, attention_mask):
            hidden = self[0](input_ids) * attention_mask[..., None]
            return types.SimpleNamespace(logits=self[1](hidden.cumsum(1)))

    for _, text in blocks(ROOT / "docs" / page, "python"):
        names = {
            "kfac_cli": kfac_cli,
            "torch": torch,
            "model": torch.nn.Sequential(OrderedDict(fc2=torch.nn.Linear(3, 2))),
            "loss_fn": torch.nn.CrossEntropyLoss(),
            "my_factors": {"fc2/A": np.eye(4), "fc2/G": np.eye(2)},
            "grad": torch.randn(2, 4),
            "my_update": torch.randn(2, 4),
            "llm": Causal(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5)),
            "input_ids": torch.randint(5, (2, 4)),
            "attention_mask": torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1]]),
        }
        for n, size in (("", 4), ("2", 2)):
            names |= {f"x{n}": torch.randn(size, 3), f"y{n}": torch.randint(2, (size,))}
        exec(text, names)
        report = str(kfac_cli.factors(names["recording"]))
        assert "Rebuilt autograd's gradient" in report
        assert "masked positions" not in report
