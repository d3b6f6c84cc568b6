"""Makes `run/`: SOAP on the handwritten digits, with fc2's learning rate running away at step 451.

Needs torch, scikit-learn and pytorch_optimizer.
"""

from collections import OrderedDict
from pathlib import Path

import torch
from pytorch_optimizer import SOAP
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional


def main() -> None:
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = functional.avg_pool2d(images.float().view(-1, 8, 8) / 16, 2).flatten(1)
    layers = OrderedDict(fc1=nn.Linear(16, 12), a1=nn.ReLU(), fc2=nn.Linear(12, 12), a2=nn.ReLU())
    model = nn.Sequential(layers | {"fc3": nn.Linear(12, 10)})
    groups = [
        {"params": [*model.get_submodule(x).named_parameters(x)]} for x in ("fc1", "fc2", "fc3")
    ]
    optimizer, folder = SOAP(groups, lr=3e-3), Path(__file__).with_name("run")
    folder.mkdir(exist_ok=True)
    for step in range(1, 601):
        optimizer.param_groups[1]["lr"] *= 1.15 if 450 < step <= 520 else 1
        chosen = torch.randint(len(images), (64,))
        optimizer.zero_grad()
        functional.cross_entropy(model(images[chosen]), labels[chosen]).backward()
        optimizer.step()
        if step % 100 == 0:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved, folder / f"step_{step}.pt")


if __name__ == "__main__":
    main()
