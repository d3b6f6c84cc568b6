"""What only a real process shows: pipes, terminals, exit codes and memory."""

import io
import os
import pty
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.lib.format import open_memmap

from kfac_cli.cli.app import COMMANDS, MATRIX_COMMANDS
from kfac_cli.commands.measure import condition
from kfac_cli.version import __version__
from tests.support import KFAC, peak_mebibytes, save, shell

ON_ARRAYS = [name for name in COMMANDS if name != "explain"]


@pytest.mark.parametrize("name", [*ON_ARRAYS, *(f"matrix {name}" for name in MATRIX_COMMANDS)])
def test_help_has_formula_shapes_and_example(kfac, name):
    text = kfac(f"{name} --help").out
    assert all(word in text for word in ("Formula:", "Shapes:", "Example:", f"kfac {name} "))


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("conditon", "Did you mean"),
        ("condition", "SOURCE"),
        ("condition m.npy --damping nan", "--damping"),
        ("condition m.npy --damping x", "--damping"),
        ("condition m.npy --format junit", "check"),
        ("condition m.npy --format x", "json"),
        ("condition m.npy --jobs 0", "--jobs"),
        ("condition n.npy", "Did you mean m.npy?"),
        ("grouped m.npy m.npy", "--groups"),
    ],
)
def test_usage_errors_exit_2(kfac, line, word):
    save(m=np.eye(2))
    assert kfac(line).refused(word)


@pytest.mark.parametrize("error", [EOFError, KeyError, MemoryError, BrokenPipeError])
def test_a_crash_is_not_a_failed_gate(kfac, error, monkeypatch):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr(condition, "condition", crash)
    assert kfac("condition m.npy").code == 2


def test_version():
    assert shell("--version", text=True).stdout == f"kfac {__version__}\n"


def test_pipes_in_and_out(tmp_path):
    source = io.BytesIO()
    np.save(source, np.diag([1.0, 3]))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = shell(
        "regularize", "-", "--damping", 1, "-o", "-", input=source.getvalue(), env=environment
    )
    assert np.load(io.BytesIO(result.stdout)).tolist() == [[2, 0], [0, 4]]
    assert b"condition after" in result.stderr
    assert not list(tmp_path.iterdir())
    for data, cause in (
        (b"", b"empty"),
        (source.getvalue()[:-3], b"truncated"),
        (b"1,2\n", b"text"),
    ):
        result = shell("condition", "-", input=data)
        assert (result.returncode, cause in result.stderr) == (2, True)


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--json"], 0), (["--max-condition=1"], 1)])
def test_a_closed_pipe_keeps_the_verdict(kfac, flags, code):
    save(m=np.diag([1.0, 3]))
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [*KFAC, "condition", "m.npy", *flags], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (code, b"")


def test_progress_shows_on_a_terminal_only():
    script = (
        "import time; from kfac_cli.runtime import progress; progress.DELAY_SECONDS = 0;"
        "[time.sleep(0.2) for _ in progress.track(range(5), 5, 'Counting')]"
    )
    command, (screen, terminal) = [sys.executable, "-c", script], pty.openpty()
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"Counting" in os.read(screen, 4096)
    assert subprocess.run(command, capture_output=True).stderr == b""


@pytest.mark.parametrize(
    "line",
    [
        "conv-stat big.npy grads.npy",
        "grouped big.npy grads.npy --groups 2",
        "bn-stats big.npy",
        "inspect big.npy fortran.npy square.npy",
        "compare big.npy fortran.npy",
        "factors acts.npy acts.npy --kernel 3 --padding 1",
    ],
)
def test_streaming_stays_under_200_mebibytes(kfac, line):
    # Sparse files: 1 GB each to read, and nothing on disk.
    shapes = {"big": (2**19, 512), "fortran": (2**19, 512), "grads": (2**19, 8)}
    for name, shape in (shapes | {"square": (2**14, 2**14), "acts": (128, 64, 56, 56)}).items():
        open_memmap(f"{name}.npy", "w+", np.float32, shape, fortran_order=name == "fortran")
    assert peak_mebibytes(*line.split()) < 200


def test_fisher_stays_under_200_mebibytes(kfac):
    rng = np.random.default_rng(0)
    np.save("x.npy", rng.standard_normal((1000, 16, 576), dtype=np.float32))
    np.save("g.npy", rng.standard_normal((1000, 16, 64), dtype=np.float32))
    assert peak_mebibytes("fisher", "x.npy", "g.npy") < 200


@pytest.mark.parametrize(("typed", "offered"), [("co", "condition"), ("check --da", "--damping")])
def test_the_shell_completes_commands_and_flags(typed, offered):
    asked = {"COMP_WORDS": f"kfac {typed}", "COMP_CWORD": str(len(typed.split()))}
    environment = os.environ | asked | {"_KFAC_COMPLETE": "complete_bash"}
    assert offered in shell(env=environment, text=True).stdout.split()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("output", [[], ["-o", "out.h5"]])
def test_a_signal_ends_the_command_even_inside_a_destructor(kfac, how, output):
    save(m=np.eye(2))
    script = (
        "import os, signal, numpy as np, kfac_cli.__main__ as m\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"class Trap:\n def __del__(self): os.kill(os.getpid(), {int(how)}); sum(range(99))\n"
        "solve = np.linalg.eigvalsh; np.linalg.eigvalsh = lambda x: [Trap() and 0, solve(x)][1]\n"
        "m.main()"
    )
    line = [sys.executable, "-c", script, "regularize", "m.npy", "--damping=1", *output]
    result = subprocess.run(line, capture_output=True)
    assert (result.returncode in (-how, 128 + how), result.stdout + result.stderr) == (True, b"")
    assert os.listdir() == ["m.npy"]


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("condition m.npy >&-", "standard output is closed"),
        ("matrix symmetrize m.npy -o - >&-", "standard output is closed"),
        ("condition - <&-", "nothing is piped in"),
        ("matrix symmetrize m.npy -o ''", "-o is empty"),
        ("spectrum m.npy -o ''", "-o is empty"),
        ("condition ''", "path is empty"),
    ],
)
def test_closed_streams_and_empty_paths(kfac, line, word):
    save(m=np.eye(2))
    result = subprocess.run(
        f"{shlex.join(KFAC)} {line}", shell=True, capture_output=True, text=True
    )
    assert (result.returncode, word in result.stderr) == (2, True)
