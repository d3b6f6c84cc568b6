"""Recording never breaks the training that it watches."""

import copy
import os
import subprocess
import sys
import textwrap

import pytest

import kfac_cli
from tests.support import load_h5

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def python(script):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_full_disk_is_an_error_and_training_goes_on(torch, kfac):
    printed = python("""
        import gc, os, resource, torch, kfac_cli
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
        x = torch.randn(8192, 64)
        expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))

        def record():
            model.zero_grad()
            with kfac_cli.torch.record(model, "r.h5", grad_scale=1):
                model(x).sum().backward()

        record()
        earlier = open("r.h5", "rb").read()
        for room in (0, 100, 5000, 10**6, 10**7, len(earlier) - 10):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            try:
                record()
            except kfac_cli.OutputError as error:
                print(error)
            gc.collect()
            assert all(torch.equal(p.grad, g) for p, g in zip(model.parameters(), expected))
            assert os.listdir() == ["r.h5"] and open("r.h5", "rb").read() == earlier
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        record()
    """)
    assert printed == "cannot write r.h5: File too large. Nothing was changed.\n" * 6
    assert kfac("factors r.h5").code == 0


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_valid_padding(torch, kfac, axes):
    model = getattr(torch.nn, f"Conv{axes}d")(2, 3, 2, padding="valid")
    with kfac_cli.torch.record(model, "r.h5", grad_scale=1):
        model(torch.randn(4, 2, *[5] * axes)).square().sum().backward()
    assert "Rebuilt autograd's gradient of 1 module" in kfac("factors r.h5").out
    arrays = f"r.h5:model/input r.h5:model/grad_output --kernel 2 --spatial-dims {axes} --json"
    valid, zero = (kfac(f"conv-stat {arrays} --padding {x}").row for x in ("valid", "0"))
    assert valid == zero


def test_a_copy_of_the_model_is_not_recorded_and_keeps_no_hook(torch, kfac):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    x = torch.randn(5, 3)
    with kfac_cli.torch.record(model, "r.h5", grad_scale=1):
        before = copy.deepcopy(model)
        before(torch.randn(7, 3)).sum().backward()
        model(x).sum().backward()
        after = copy.deepcopy(model)
        torch.save(model, "model.pt")
    assert load_h5("r.h5")["0/input"].shape == (5, 3)
    for twin in (before, after):
        assert torch.equal(twin(x), model(x))
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in twin.modules())
    python("""
        import sys, torch
        sys.modules["kfac_cli"] = None
        assert torch.load("model.pt", weights_only=False)(torch.ones(3)).shape == (2,)
    """)


def test_a_module_whose_values_cannot_be_taken_is_left_out(torch, kfac):
    model = torch.nn.ModuleDict({"sparse": torch.nn.Linear(3, 3), "dense": torch.nn.Linear(3, 2)})
    with kfac_cli.torch.record(model, "r.h5", grad_scale=1) as recording:
        model["dense"](model["sparse"](torch.eye(3).to_sparse())).sum().backward()
    assert list(recording.skipped) == ["sparse"]
    assert model["sparse"].weight.grad.any()
    assert kfac("factors r.h5").code == 0


def test_a_tensor_parallel_module_is_named_and_left_out(torch, kfac):
    printed = python("""
        import torch, kfac_cli
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel
        from torch.testing._internal.distributed.fake_pg import FakeStore

        # Rank 0 of two, with no other process and no socket.
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        with kfac_cli.torch.record(model, "r.h5", grad_scale=1) as recording:
            model(torch.randn(5, 4)).sum().backward()
        print(*(name for name, why in recording.skipped.items() if "tensor-parallel" in why))
    """)
    assert printed == "0 1\n"
    assert (os.listdir(), list(kfac("factors r.h5 --json").named)) == (["r.h5"], ["2/A", "2/G"])


RANK = """
    import datetime, os, sys, torch, kfac_cli

    rank = int(sys.argv[1])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = torch.distributed.FileStore("store", 2)
    group = {"store": store, "rank": rank, "world_size": 2}
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=100), **group)
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        torch.manual_seed(0)
        plain, inputs = torch.nn.Linear(3, 2), torch.randn(2, 5, 3)
        (expected,) = torch.autograd.grad(plain(inputs).square().mean(), plain.weight)
        model = torch.nn.parallel.DistributedDataParallel(plain, **options)
        x, y = inputs[rank], torch.zeros(5, 2)
        for step in range(3):
            try:
                with kfac_cli.torch.record(model, f"rank{rank}.h5") as recording:
                    recording.backward(model(x), y, loss="mse", fisher="exact")
            except kfac_cli.InvalidParameterError:
                print("refused", *options, step)
            model.zero_grad()
            model(x).square().mean().backward()
            assert torch.allclose(plain.weight.grad, expected, atol=1e-6), (options, step)
    torch.save(inputs, f"inputs{rank}.pt")

    # Gloo's threads outlive destroy_process_group(). One that asks for the GIL while Python shuts
    # down aborts the process, with or without kfac. So leave without a shutdown, once the other
    # rank no longer needs this one's connection.
    store.set(f"done{rank}", "yes")
    store.wait(["done0", "done1"], datetime.timedelta(seconds=100))
    sys.stdout.flush()
    os._exit(0)
"""


def test_two_ranks_go_on_averaging_their_gradients(torch, kfac):
    command = [sys.executable, "-c", textwrap.dedent(RANK)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, rank], **pipes) for rank in "01"]
    printed = [rank.communicate(timeout=240) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], printed
    assert printed[0][0] == "refused static_graph 0\n"
    samples = torch.load("inputs0.pt").reshape(10, 3)
    joined = kfac_cli.factors("rank*.h5").arrays
    assert joined["model/A"][:3, :3] == pytest.approx((samples.T @ samples / 10).numpy(), abs=1e-6)
    assert joined["model/G"].diagonal() == pytest.approx(2)
