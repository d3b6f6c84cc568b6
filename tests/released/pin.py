"""Records what a released kfac answers, for `test_promises.py` to hold later ones to.

    python tests/released/pin.py PATH_TO_THAT_RELEASES_KFAC

It writes `<version>.jsonl` and `files/<version>.*` beside this script. They are never edited.
A line that an earlier release has pinned is left out.

    python tests/released/pin.py PATH_TO_KFAC WHY LINE...

pins the right answers to lines that a release got wrong, in `corrected.jsonl`.
"""

import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
S, D = "sample_data", "tests/data"
DUMPS = [
    f"{S}/factors.h5",
    f"{S}/sick.h5",
    f"{D}/conv_geometries.h5:grouped",
    f"{D}/curvlinops/ekfac.pt",
    f"{D}/curvlinops/preconditioned",
    *(f"{D}/{name}" for name in json.loads((ROOT / D / "expected.json").read_text())),
]
ON_EACH_DUMP = [
    "inspect {}",
    "condition {}",
    "condition {} --layers --damping 1e-3 --max-condition 1e4",
    "spectrum {} --damping 1e-3",
    "check {}",
    "check {} --damping 1e-3 --max-condition 1e4 --strict",
    "regularize {} --damping 1e-2 --max-condition 100",
]
WALK = f"{S}/walkthrough"
CONV2 = f"{D}/curvlinops/preconditioned/conv2"
ONEBATCH = f"{D}/curvlinops/kfac_onebatch.pt"
OTHERS = [
    f"conv-stat {S}/patches.npy {S}/grads.npy --kernel 3",
    f"conv-stat {D}/batch/conv2_patches.npy {D}/batch/conv2_grads.npy --bias",
    f"conv-stat {S}/patches.npy {S}/grouped_grads.npy",
    f"grouped {S}/grouped_input.npy {S}/grouped_grads.npy --groups 2 --layout weight",
    f"bn-stats {S}/bn_input.npy --eps 1e-5",
    f"factors {S}/patches.npy {S}/grads.npy",
    f"factors {WALK}/acts.npy {WALK}/grads.npy --kernel 3 --padding 1 --bias "
    "--normalize examples --grad-scale 64",
    f"factors {D}/conv_geometries.h5:depthwise/input {D}/conv_geometries.h5:depthwise/grad_output "
    "--kernel 3 --stride 2 --padding 1 --groups 4 --normalize none",
    *(
        f"precondition {CONV2}_grad.npy {CONV2}_A.npy {CONV2}_G.npy --damping 1e-3 "
        f"--damping-mode {mode}"
        for mode in ("factor", "pi", "exact")
    ),
    f"precondition {WALK}/grad.npy {S}/factors.h5:conv1",
    f"precondition {WALK}/grad.npy {S}/factors.h5",
    f"inspect {S}",
    f"inspect {D}/kronfluence/factors_fp16_overflow --raw",
    f"condition {CONV2}_A.npy {CONV2}_G.npy --layers",
    f"condition {S}/factors.h5:fc1/A {S}/missing.npy",
    f"condition {S}/patches.npy",
    f"condition {D}/conv_geometries.h5:depthwise/A/1 --precision float16",
    f"condition {D}/kfac-pytorch/checkpoint_step20.pth.tar:fc1",
    f"spectrum {S}/factors.h5 --layers --damping 1e-3 --damping-mode pi",
    f"spectrum {D}/laplace/state_dict.bin --layers --damping 1",
    f"check {S}/sick.h5 --select fc* --exclude fc2* --ignore zero",
    f"check {D}/conv_geometries.h5 --damping 1e-3 --damping-mode pi",
    f"check {D}/kronfluence/factors_bf16 --damping 1e-8 --damping-mode factor",
    f"check {S}/patches.npy --strict",
    f"compare {S}/sick.h5 {S}/factors.h5",
    f"compare {S}/sick.h5 {S}/factors.h5 --select fc2/* --only-differences",
    f"compare {D}/curvlinops/kfac_onebatch_doubled.pt {ONEBATCH}",
    f"compare {D}/kronfluence/factors_onebatch {ONEBATCH} --up-to-scale --rtol 1e-4",
    f"compare {CONV2}_precond_pi_damping1e-3.npy {CONV2}_grad.npy --atol 1e-3",
    f"regularize {S}/factors.h5 --damping 1e-3 --damping-mode pi",
    f"regularize {S}/factors.h5 --min-eigenvalue 1e-2 --max-eigenvalue 1 --select fc*",
    f"matrix kron {S}/factors.h5:conv1/G {S}/factors.h5:conv1/A",
    f"matrix ema {D}/curvlinops/kfac_onebatch_doubled.pt {ONEBATCH} --decay 0.95",
    f"matrix symmetrize {S}/factors.h5:fc1/A",
    f"matrix diag {D}/kronfluence/factors_onebatch:gradient_eigenvalues/fc1",
    f"matrix clamp {D}/kronfluence/factors_onebatch:gradient_eigenvalues/fc1 --min 1 --max 2",
    f"history {S}/run",
    f"history {S}/run --layers --select fc2*",
    f"factors {WALK}/step.h5 --normalize examples --ekfac",
    f"factors {D}/recording_v1.h5 --approximation reduce --exclude embed",
    f"fisher {WALK}/step.h5",
    f"check {D}/cases/broken_soap/bad.pt",
    f"check {D}/cases/hooks_never_ran/kfac.pt --relative-damping 0.1",
    f"compare {D}/cases/root_exponent/opt.pt {D}/cases/root_exponent/ref.pt --only-differences",
    f"compare {D}/cases/two_libraries/kron {D}/cases/two_libraries/berg --rename model.=",
    f"factors {D}/recording_v2.h5",
    f"fisher {D}/recording_v2.h5",
    f"bn-stats {S}/bn_input.npy --grads {S}/bn_input.npy --grad-scale 0.5",
    f"compare {D}/cases/per_channel_scale/bad {D}/cases/per_channel_scale/reference.safetensors",
    f"check {S}/run/step_400.pt --strict",
    f"check {D}/optimisers/heavyball_soap.pt",
    f"history {S}/run/step_400.pt {S}/run/step_500.pt {S}/run/step_600.pt",
    *(
        f"history {D}/runs/{run}"
        for run in ("distributed-shampoo_blow_up", "kfac-pytorch_lost_state", "soap_stale")
    ),
    *(
        f"fit-update {CONV2}_grad.npy {CONV2}_{update}.npy {CONV2}_A.npy {CONV2}_G.npy"
        for update in ("precond_pi_damping1e-3", "grad")
    ),
]


def run(kfac, line):
    return subprocess.run([kfac, *line.split()], cwd=ROOT, capture_output=True, text=True)


def answer(kfac, line):
    done = run(kfac, f"{line} --json")
    printed = json.loads(done.stdout) if done.stdout else None
    return {"line": line, "code": done.returncode, "json": printed}


def read(paths):
    pins = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return {pin["line"]: pin for pin in pins}


def write(path, pins, mode):
    with open(path, mode) as out:
        for pin in pins:
            print(json.dumps(pin, separators=(",", ":")), file=out)


def pin_release(kfac):
    version = run(kfac, "--version").stdout.split()[1]
    pinned = read(HERE.glob("*.jsonl"))
    lines = [*(form.format(dump) for dump in DUMPS for form in ON_EACH_DUMP), *OTHERS]
    write(HERE / f"{version}.jsonl", (answer(kfac, x) for x in lines if x not in pinned), "x")
    for extension in ("h5", "npz", "safetensors"):
        target = (HERE / "files" / f"{version}.{extension}").relative_to(ROOT)
        run(kfac, f"factors {S}/patches.npy {S}/grads.npy -o {target}").check_returncode()


def correct(kfac, why, *lines):
    path = HERE / "corrected.jsonl"
    pins = read([path]) | {line: {"why": why} | answer(kfac, line) for line in lines}
    write(path, pins.values(), "w")


if __name__ == "__main__":
    if sys.argv[2:]:
        correct(*sys.argv[1:])
    else:
        pin_release(sys.argv[1])
