import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        ("core", "io|commands|render|cli|rules|workers"),
        ("io", "core|commands|render|cli|rules|workers"),
        ("render", "core|io|commands|cli"),
        ("commands", "cli"),
    ],
)
def test_data_goes_one_way(package, barred):
    files = list((ROOT / "kfac_cli" / package).rglob("*.py"))
    assert files
    assert not [f for f in files if re.search(rf"kfac_cli(\.| import )({barred})\b", f.read_text())]


def test_a_small_run_loads_nothing_heavy(tmp_path):
    np.save(tmp_path / "m.npy", np.eye(16))
    script = (
        "import sys; from kfac_cli.cli.app import run;"
        "run(['condition', 'm.npy', '--damping', '1', '--format', 'csv']); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert not {"scipy", "h5py", "rich", "pydantic", "threadpoolctl"} & set(loaded.split())
