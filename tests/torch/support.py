"""Tiny models, and what hooks of the tests' own make of them."""

import numpy as np

import kfac_cli


def custom(nn, forward, **modules):
    model = type("Model", (nn.ModuleDict,), {"forward": forward})
    return model(modules)


def recorded(model, x, y, loss="cross-entropy", fisher="exact", path=None, **options):
    """A recording of one batch. `samples` and `seed` go to backward, and the rest to record."""
    draws = {key: options.pop(key) for key in ("samples", "seed") if key in options}
    with kfac_cli.torch.record(model, path, **options) as recording:
        recording.backward(model(x), y, loss=loss, fisher=fisher, **draws)
    return recording


def sums(recording, **options):
    return kfac_cli.factors(recording, normalize="none", **options).arrays


def watch(model, run):
    """Return what `run()` does, and each leaf module's input and output by name."""
    seen = {}
    handles = [
        module.register_forward_hook(
            lambda _, args, output, name=name: seen.update({name: (args[0], output)})
        )
        for name, module in model.named_modules()
        if hasattr(module, "weight")
    ]
    result = run()
    for handle in handles:
        handle.remove()
    return result, seen


def gram(rows):
    rows = np.asarray(rows.detach()).reshape(-1, rows.shape[-1])
    return rows.T @ rows
