import re
import subprocess
import sys

import numpy as np

from tests.support import ROOT


def test_only_the_command_line_spells_flags():
    for package in ("numerics", "samples", "model", "sources", "output", "runtime", "measuring"):
        files = list((ROOT / "kfac_cli" / package).rglob("*.py"))
        assert files
        assert not [file for file in files if re.search(r"--[a-z]", file.read_text())]


def test_a_small_run_loads_nothing_heavy(tmp_path):
    np.save(tmp_path / "m.npy", np.eye(16))
    script = (
        "import sys; from kfac_cli.cli.app import run;"
        "run(['condition', 'm.npy', '--damping', '1', '--format', 'csv']); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert not {"scipy", "h5py", "rich", "threadpoolctl"} & set(loaded.split())


def test_the_numerics_hold_no_wording():
    files = list((ROOT / "kfac_cli" / "numerics").rglob("*.py"))
    assert files
    wording = r"^\s*from kfac_cli\.(spelling|text|errors|options)\b"
    assert not [file for file in files if re.search(wording, file.read_text(), re.M)]
