import json
import os
from typing import NamedTuple

import pytest

# Before NumPy loads, here and in child processes: BLAS threads spin on a busy machine.
os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")


from kfac_cli.cli.app import run


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test that is skipped.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for need in {"torch", "browser"}.intersection(item.fixturenames):
            item.add_marker(need)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.fixture(autouse=True)
def no_terminal_width(monkeypatch):
    """Reports wrap at COLUMNS, which would split the sentences that tests look for."""
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def torch():
    """PyTorch, seeded, so that a test draws the same numbers whichever tests ran before it."""
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def rows(self):
        return self.json["rows"]

    @property
    def row(self):
        (row,) = self.rows
        return row

    @property
    def named(self):
        return {row["name"]: row for row in self.rows}

    @property
    def findings(self):
        return {(f["rule"], f["name"]): f for f in self.json["findings"]}

    def refused(self, *words):
        """Did it exit 2 with a proper message that has all of `words`?"""
        assert "internal error" not in self.err, self.err
        assert "error: " in self.err
        for word in words:
            assert word in self.err
        return self.code == 2


@pytest.fixture
def kfac(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder. A string is split at spaces."""
    monkeypatch.chdir(tmp_path)

    def call(line, *more):
        return Result(run([*line.split(), *map(str, more)]), *capsys.readouterr())

    return call


@pytest.fixture
def cluster():
    """A Dask cluster on the loopback interface, with two worker processes."""
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as running:
        yield running
