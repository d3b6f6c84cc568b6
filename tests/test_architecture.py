import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT


def test_only_the_command_line_spells_flags():
    for package in ("numerics", "samples", "model", "sources", "output", "runtime", "measuring"):
        files = list((ROOT / "kfac_cli" / package).rglob("*.py"))
        assert files
        assert not [file for file in files if re.search(r"--[a-z]", file.read_text())]


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("condition m.npy --damping 1", "measure"),
        ("conv-stat m.npy m.npy", "reference"),
        ("check m.npy --damping 1", "check explain"),
    ],
)
def test_a_small_run_loads_only_what_it_needs(tmp_path, line, own):
    np.save(tmp_path / "m.npy", np.eye(16))
    script = (
        "import sys; from kfac_cli.cli.app import run;"
        "assert run([*sys.argv[1:], '--format', 'csv']) == 0; print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, *line.split()]
    loaded = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()[-1].split()
    assert not {"scipy", "h5py", "rich", "threadpoolctl", "tomllib"} & set(loaded)
    unneeded = "kfac_cli.sources.layouts.libraries", "kfac_cli.sources.formats.pickles"
    assert not [name for name in loaded if name.startswith(unneeded)]
    # `check` and `history` are declared in one module, so each loads the other's options.
    of_commands = [name.split(".")[2:] for name in loaded if name.startswith("kfac_cli.commands.")]
    others = [path for path in of_commands if path[0] not in own.split()]
    allowed = [["history"], ["history", "options"]] if "check" in own else []
    assert sorted(others) == allowed


def test_the_numerics_hold_no_wording():
    files = list((ROOT / "kfac_cli" / "numerics").rglob("*.py"))
    assert files
    wording = r"^\s*from kfac_cli\.(spelling|text|errors|options)\b"
    assert not [file for file in files if re.search(wording, file.read_text(), re.M)]
