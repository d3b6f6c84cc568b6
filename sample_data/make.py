"""Makes the sample data, and shows how to dump a layer's arrays from PyTorch.

Needs torch and scikit-learn. It trains a small CNN on scikit-learn's copy of the UCI
handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0) and saves one batch beside this file.
"""

from collections import OrderedDict
from pathlib import Path

import h5py
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import kfac_cli

HERE = Path(__file__).parent
BATCH = 64


def train(images: Tensor, labels: Tensor) -> nn.Sequential:
    layers = OrderedDict(
        conv1=nn.Conv2d(1, 4, 3, padding=1),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(4, 8, 3, padding=1, groups=2, bias=False),
        norm=nn.BatchNorm2d(8),
        relu2=nn.ReLU(),
        pool=nn.MaxPool2d(4),
        flatten=nn.Flatten(),
        fc1=nn.Linear(32, 16),
        relu3=nn.ReLU(),
        fc2=nn.Linear(16, 10),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(200):
        chosen = torch.randint(len(images), (BATCH,))
        optimizer.zero_grad()
        functional.cross_entropy(model(images[chosen]), labels[chosen]).backward()
        optimizer.step()
    return model


def record(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, dict[str, Tensor]]:
    """Each layer's input, and the gradient of the mean loss by its output."""
    seen: dict[str, dict[str, Tensor]] = {}
    handles = []
    for name, layer in model.named_children():

        def keep(_: nn.Module, inputs: tuple[Tensor], output: Tensor, name: str = name) -> None:
            seen[name] = {"input": inputs[0].detach()}
            output.register_hook(lambda grad: seen[name].update(grad=grad.detach()))

        handles.append(layer.register_forward_hook(keep))
    model.zero_grad()
    functional.cross_entropy(model(images), labels).backward()
    for handle in handles:
        handle.remove()
    return seen


def rows(seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Patches and gradients of the summed loss, with one row per (example, location)."""
    inputs, grads = seen["input"], seen["grad"] * len(seen["grad"])
    if inputs.ndim == 2:
        return inputs, grads
    patches = functional.unfold(inputs, 3, padding=1)
    return patches.transpose(1, 2).flatten(0, 1), grads.flatten(2).transpose(1, 2).flatten(0, 1)


def sums(seen: dict[str, Tensor]) -> tuple[Tensor, Tensor, int]:
    """sum(a a^T) with a bias column, sum(g g^T), and the number of samples."""
    a, g = (x.double() for x in rows(seen))
    a = functional.pad(a, (0, 1), value=1.0)
    return a.T @ a, g.T @ g, len(a)


def save(name: str, values: Tensor) -> None:
    (HERE / name).parent.mkdir(exist_ok=True)
    np.save(HERE / name, values.detach().float().contiguous().numpy())


def save_walkthrough(conv: nn.Conv2d, seen: dict[str, Tensor]) -> None:
    gradient = torch.cat([conv.weight.grad.flatten(1), conv.bias.grad[:, None]], dim=1)
    a, g, samples = sums(seen)
    a, g = a / samples + 1e-3 * torch.eye(len(a)), g / BATCH + 1e-3 * torch.eye(len(g))
    save("walkthrough/acts.npy", seen["input"])
    save("walkthrough/grads.npy", seen["grad"])
    save("walkthrough/grad.npy", gradient)
    save("walkthrough/my_update.npy", g.inverse() @ gradient.double() @ a.inverse())


def save_recording(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """A recording, and factors made without it, of which one has a fault."""
    path, layers, mine = HERE / "walkthrough/step.h5", ("conv1", "fc2"), {}
    with kfac_cli.torch.record(model, path, grad_scale=BATCH, select=layers):
        seen = record(model, images, labels)
    for layer in layers:
        a, g, samples = sums(seen[layer])
        mine |= {f"{layer}/A": (a / samples).float(), f"{layer}/G": (g / BATCH).float()}
    mine["fc2/G"] /= BATCH**2  # as if from the gradient of the mean loss
    torch.save(mine, HERE / "walkthrough/mine.pt")


def save_factors(whole: dict[str, dict[str, Tensor]]) -> None:
    """A healthy dump, and the same dump with two faults put in."""
    with h5py.File(HERE / "factors.h5", "w") as healthy, h5py.File(HERE / "sick.h5", "w") as sick:
        for layer in ("conv1", "fc1", "fc2"):
            a, g, samples = sums(whole[layer])
            for name, total in ((f"{layer}/A", a), (f"{layer}/G", g)):
                factor = healthy[name] = (total / samples).float().numpy()
                if name == "conv1/A":  # a sum that was kept in float16
                    factor = (total.half() / samples).numpy()
                if name == "fc1/G":  # a backward hook that never ran
                    factor = np.zeros_like(factor)
                sick[name] = factor


def main() -> None:
    torch.manual_seed(5)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    model = train(images, labels)

    seen = record(model, images[:BATCH], labels[:BATCH])
    for name, values in zip(("patches", "grads"), rows(seen["conv1"]), strict=True):
        save(f"{name}.npy", values)
    save("grouped_input.npy", rows(seen["conv2"])[0][:1024])
    save("grouped_grads.npy", rows(seen["conv2"])[1][:1024])
    save("bn_input.npy", seen["norm"]["input"])
    save_walkthrough(model.conv1, seen["conv1"])
    save_recording(model, images[:BATCH], labels[:BATCH])
    save_factors(record(model, images, labels))


if __name__ == "__main__":
    main()
