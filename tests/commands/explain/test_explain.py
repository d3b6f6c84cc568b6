import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from kfac_cli.commands.check import judge
from kfac_cli.commands.check.subjects import FactorCase
from kfac_cli.commands.explain.registry import topics
from kfac_cli.model.arrays import InMemory
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.spectra.measure import measure
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.options.settings import Settings
from kfac_cli.rules.rule import Need
from tests.support import ROOT, save_h5


def test_the_list(kfac):
    rows = kfac("explain --json").rows
    assert {tuple(row) for row in rows} == {("name", "command", "severity", "summary")}
    listed = {(row["command"], row["name"]): row["severity"] for row in rows}
    assert listed["check", "zero"] == listed["history", "blow-up"] == "error"
    assert (listed["check", "flat"], listed["compare", "scaled"]) == ("warning", None)


@pytest.mark.parametrize("topic", topics(), ids=lambda topic: f"{topic.command}-{topic.name}")
def test_every_explanation_has_its_five_parts(kfac, topic):
    assert all(part.endswith((".", "`", ")")) for part in topic.explanation)
    shown = kfac("explain", topic.name)
    assert shown.code == 0
    assert all(" ".join(part.split()) in " ".join(shown.out.split()) for part in topic.explanation)


@pytest.mark.parametrize(
    ("typed", "meant"), [("blowup", "blow-up"), ("NOT_INVERT", "not-invertible")]
)
def test_an_unknown_name(kfac, typed, meant):
    assert kfac("explain", typed).refused(typed, f"nearest is {meant}")


def test_only_a_failed_report_points_to_it(kfac):
    save_h5("f.h5", {"fc/A": np.diag([1.0, 0.0]), "fc/G": np.eye(2)})
    assert "kfac explain" not in kfac("check f.h5").out
    assert "kfac explain singular" in kfac("check f.h5 --strict").out
    assert "kfac explain blow-up" in kfac("history", ROOT / "sample_data" / "run").out


@pytest.mark.parametrize("diagonal", [[1, -1], [1, 0], [0, 0], [1e-9, 1e-9], [1, 1e-3]])
@pytest.mark.parametrize("damping", [None, Damping(1e-3)])
def test_a_rule_that_does_not_need_eigenvalues_does_not_read_them(diagonal, damping):
    measured = measure(InMemory(np.diag(np.array(diagonal, np.float16))))
    rules = [rule for rule in judge.RULES if Need.EIGENVALUES not in rule.needs]
    settings = Settings(damping, max_condition=10)
    with_them, without = (
        judge.apply_rules(
            [FactorCase(source="", name="A", settings=settings, measured=x, stacked=False)], rules
        )
        for x in (measured, Measurements(measured.profile))
    )
    assert with_them == without != []


def test_the_documented_rule_is_one_file(tmp_path):
    shutil.copytree(ROOT / "kfac_cli", tmp_path / "kfac_cli")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    (tmp_path / "kfac_cli/commands/history/rules/shrunk.py").write_text(code)
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(3, 2))
    for step, scale in ((1, 1.0), (2, 1.1), (3, 0.01)):
        factors = {"fc/A": np.diag(1 + rng.random(2)), "fc/G": np.diag(1 + rng.random(3))}
        save_h5(tmp_path / f"step_{step}.h5", factors | {"model/fc.weight": scale * weight})

    def kfac(*arguments):
        command = [sys.executable, "-m", "kfac_cli", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    assert "What the layer had learned is gone." in kfac("explain", "shrunk")
    assert "shrunk" in kfac("history", "step_*.h5", "--field", "rules")
