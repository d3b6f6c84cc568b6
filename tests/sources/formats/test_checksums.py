"""One flipped bit in what is read is damage, wherever the format has a checksum."""

import os
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import kfac_cli as k
from kfac_cli.sources.formats.binary import archive
from kfac_cli.sources.formats.binary.files import File
from tests.support import DATA, Storage, gram, noise, save_checkpoint, tensor

FACTOR = gram(40, dtype="f4")


def flip(path, values):
    """Flip the lowest bit of the last of `values`, which no rule could tell from rounding."""
    data, stored = bytearray(Path(path).read_bytes()), np.asarray(values).tobytes()
    data[data.index(stored) + len(stored) - values.itemsize] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize(
    "line",
    [
        "check c.pt",
        "inspect c.pt",
        "condition c.pt",
        "spectrum c.pt",
        "compare c.pt sound.pt",
        "regularize c.pt --damping 1",
        "history c.pt",
        "conv-stat c.pt:fc/A c.pt:fc/A",
    ],
)
def test_a_flipped_bit_is_named_by_every_command(kfac, line):
    for name in ("c.pt", "sound.pt"):
        save_checkpoint(name, {"fc": {"A": tensor(FACTOR), "G": tensor(np.eye(3))}})
    assert kfac(line).code == 0
    flip("c.pt", FACTOR)
    assert kfac(line).refused("c.pt:fc/A", "checksum")


def test_the_other_arrays_are_still_judged(kfac):
    weight = noise(3, 5, dtype="f4")
    save_checkpoint("c.pt", {"A": tensor(FACTOR), "w": tensor(weight)})
    flip("c.pt", weight)
    result = kfac("check c.pt --json")
    assert result.refused("c.pt:w")
    assert result.named["A"]["status"] == "ok"
    assert kfac("check c.pt --exclude w").code == 0


@pytest.mark.parametrize(
    ("shape", "strides", "source"),
    [((40, 40), (1, 40), "m"), ((4, 4), (40, 1), "m"), ((4, 20, 20), None, "m/0")],
    ids=["column-major", "view", "member of a stack"],
)
def test_a_part_of_a_storage_is_tested_with_the_whole(kfac, shape, strides, source):
    save_checkpoint("c.pt", {"m": tensor(Storage(FACTOR), shape, strides), "v": tensor([1.0])})
    assert kfac(f"condition c.pt:{source}").code == 0
    flip("c.pt", FACTOR)
    assert kfac(f"condition c.pt:{source}").refused("checksum")


def test_a_flipped_bit_in_a_counter_or_a_setting(kfac):
    step = np.array(12345.0, "f4")
    save_checkpoint("c.pt", {"A": tensor(FACTOR), "step": tensor(step), "lr": 0.125})
    shutil.copy("c.pt", "setting.pt")
    flip("c.pt", step)
    assert kfac("check c.pt").refused("c.pt:step", "checksum")
    flip("setting.pt", np.array(0.125, ">f8"))
    assert kfac("check setting.pt").refused("checksum")


def test_a_flipped_bit_in_a_distributed_checkpoint(kfac):
    shutil.copytree(DATA / "checkpoints/dcp/row_sharded", "d")
    assert kfac("check d").code == 0
    name, factor = next(iter(k.load("d").items()))
    row = factor[0].astype("f4")
    (shard,) = (path for path in Path("d").glob("*.distcp") if row.tobytes() in path.read_bytes())
    shard.chmod(0o644)
    flip(shard, row)
    assert kfac("check d").refused(name, "checksum")


def test_a_checksum_of_zero_was_not_recorded(kfac):
    save_checkpoint("c.pt", {"A": tensor(FACTOR)})
    data = Path("c.pt").read_bytes()
    with zipfile.ZipFile("c.pt") as saved:
        for member in saved.infolist():
            data = data.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    Path("c.pt").write_bytes(data)
    assert kfac("check c.pt").code == 0


@pytest.mark.parametrize("recorded", [True, False])
def test_what_pytorch_writes(torch, kfac, recorded):
    torch.serialization.set_crc32_options(recorded)
    try:
        torch.save({"A": torch.from_numpy(FACTOR)}, "c.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert kfac("check c.pt").code == 0
    flip("c.pt", FACTOR)
    assert kfac("check c.pt").code == (2 if recorded else 0)


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of bytes")
@pytest.mark.parametrize("command", [k.check, k.history])
def test_the_file_is_read_once(tmp_path, command):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    saved = {"A": tensor(FACTOR), "model": {"fc.weight": tensor(np.ones((1000, 4000)))}}
    save_checkpoint(path := tmp_path / "c.pt", saved)
    command(path)  # so that its imports are not counted
    before = bytes_read()
    command(path)
    assert bytes_read() - before < 1.1 * path.stat().st_size


def test_a_member_that_goes_to_several_workers_is_tested_before_it_leaves(kfac):
    save_checkpoint("c.pt", {"A": tensor(FACTOR)})
    flip("c.pt", FACTOR)
    file = File.at("c.pt")
    member = archive.members(file, None, 0, file.size)[-1]
    outcomes = [pickle.loads(pickle.dumps(member)).checksum.matched for _ in range(3)]
    assert outcomes == [None, False, False]
