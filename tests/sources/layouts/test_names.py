"""Which parameter each of an optimiser's numbered states is taken to belong to."""

import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from kfac_cli.model.arrays import InMemory
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.identify import identify
from kfac_cli.sources.layouts.models import Model
from kfac_cli.sources.opening import Sources
from tests.support import ROOT, Storage, gram, noise, save_checkpoint, tensor


def model(shapes, ordered=True):
    """A Model of these shapes. One that is not `ordered` has sorted keys, as in safetensors."""
    arrays = {}
    for name in shapes if ordered else sorted(shapes):
        arrays[name] = Node(name)
        arrays[name].content = InMemory(np.broadcast_to(np.float32(0), shapes[name]))
    return Model(arrays, ordered)


def names(shapes, *groups, ordered=True):
    """What `identify` gives for groups of parameter names. None stands for one with no state."""
    return identify([model(shapes, ordered)], [[shapes.get(n) for n in group] for group in groups])


def trainer_checkpoint(architecture):
    """The saved shapes by name, the shapes of the groups' states, and the states' true names."""
    text = (ROOT / "tests/data/trainer_groups.txt").read_text()
    listing = text.split(f"\nmodel {architecture}\n")[1].split("\nmodel ")[0]
    saved, groups, truth = {}, [], []
    in_group = False
    for line in listing.splitlines():
        if line in ("group", "rest"):
            in_group = line == "group"
            if in_group:
                groups.append([])
            continue
        name, lengths, *idle = line.split()
        shape = tuple(int(length) for length in lengths.split("x"))
        if name != "?":
            saved[name] = shape
        if in_group:
            groups[-1].append(None if idle else shape)
            truth.append(name)
    return saved, groups, truth


def llama(layers):
    """A Llama's shapes in the model's order."""
    shapes = {"model.embed_tokens.weight": (10, 4)}
    for layer in range(layers):
        block = {f"self_attn.{letter}_proj": (4, 4) for letter in "qkvo"}
        block |= {"mlp.gate_proj": (6, 4), "mlp.up_proj": (6, 4), "mlp.down_proj": (4, 6)}
        block |= {"input_layernorm": (4,), "post_attention_layernorm": (4,)}
        shapes |= {f"model.layers.{layer}.{key}.weight": shape for key, shape in block.items()}
    return shapes | {"model.norm.weight": (4,), "lm_head.weight": (10, 4)}


def by_dimension(shapes):
    """nanoGPT's two groups, which for a Llama are the Trainer's too."""
    matrices = [name for name, shape in shapes.items() if len(shape) > 1]
    return matrices, [name for name, shape in shapes.items() if len(shape) == 1]


def soap_checkpoint(shapes):
    """The state dict of a SOAP that has one group of matrices of these shapes."""
    state = {
        number: {
            "step": 5,
            "exp_avg": tensor(noise(*shape)),
            "exp_avg_sq": tensor(np.ones(shape)),
            "GG": [tensor(gram(length)) for length in shape],
            "Q": [tensor(np.eye(length)) for length in shape],
        }
        for number, shape in enumerate(shapes)
    }
    return {"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}


def opened(path):
    with Sources() as sources:
        return sources.one(str(path))


@pytest.mark.parametrize(
    ("architecture", "unnamed"),
    [
        ("llama_tied", 0),
        ("gpt2", 0),
        ("bert", 0),
        ("convnext", 0),
        ("whisper", 0),
        ("lora", 0),
        ("dinov2", 1),  # the mask token, which has no state
        ("mixtral", 6),  # the stacks of experts
        ("vit", 16),  # its norms' place in a block differs between versions
        ("lora_q_v", 12),  # OPT has the same names, with v first
        ("frozen_embedding", 1),  # the head has its shape
        ("frozen_layer", 19),  # any of the layers may be the frozen one
    ],
)
def test_a_trainer_checkpoint_gets_no_wrong_name(architecture, unnamed):
    saved, groups, truth = trainer_checkpoint(architecture)
    given = identify([model(saved, ordered=False)], groups)
    assert [name or true for name, true in zip(given, truth, strict=True)] == truth
    assert given.count(None) == unnamed


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("layers", [12, 1100])
def test_a_llama_is_named_in_full_even_with_10000_parameters(layers, ordered):
    shapes = llama(layers)
    matrices, vectors = by_dimension(shapes)
    assert names(shapes, matrices, vectors, ordered=ordered) == matrices + vectors


def test_modules_whose_order_is_unknown_are_named_only_where_shapes_settle_it():
    shapes = {"z.weight": (3, 3), "a.weight": (3, 3), "m.weight": (5, 3), "m.bias": (5,)}
    assert names(shapes, list(shapes), ordered=False) == [None, None, "m.weight", "m.bias"]


def test_too_many_orders_to_try_leave_the_names_that_shapes_give():
    shapes = {f"part_{number}.weight": (2, 2) for number in range(40)} | {"out.weight": (3, 2)}
    assert names(shapes, list(shapes), ordered=False) == [None] * 40 + ["out.weight"]


@pytest.mark.parametrize("ordered", [True, False])
def test_random_models_with_frozen_and_idle_parameters_get_no_wrong_name(ordered):
    rng = random.Random(0)
    named = 0
    for _ in range(300):
        shapes = {}
        for block in rng.sample(["left", "right", "stack.0"], 3):
            for module in rng.sample("abcd", rng.randint(1, 3)):
                rows = rng.randint(2, 5)
                shapes[f"{block}.{module}.weight"] = (rows, rng.randint(2, 3))
                shapes[f"{block}.{module}.bias"] = (rows,)
        trained = {name: shape for name, shape in shapes.items() if rng.random() < 0.9}
        groups = by_dimension(trained)
        with_state = [[name if rng.random() < 0.9 else None for name in group] for group in groups]
        given = names(shapes, *with_state, ordered=ordered)
        truth = groups[0] + groups[1]
        assert [name or true for name, true in zip(given, truth, strict=True)] == truth
        named += len(given) - given.count(None)
    assert named > 1000


def test_muon_sorts_its_matrices_by_shape():
    shapes = llama(3)
    hidden = [name for name in by_dimension(shapes)[0] if "layers" in name]
    hidden.sort(key=shapes.get, reverse=True)
    assert names(shapes, hidden) == hidden


def test_a_group_that_may_be_sorted_or_not_gets_only_the_names_that_both_give():
    shapes = {"a": (3, 3), "b": (5, 3), "c": (3, 3)}
    assert names(shapes, ["b", "a"]) == ["b", None]


def test_a_group_in_an_order_of_its_own_is_named_by_shape_alone():
    shapes = {"a": (3, 3), "b": (3, 3), "c": (5, 3), "d": (5,)}
    assert names(shapes, ["d", "b", "a", "c"]) == ["d", None, None, "c"]


def test_each_of_two_optimisers_names_its_share_of_the_model():
    shapes = llama(2)
    matrices, vectors = by_dimension(shapes)
    ends = [matrices[0], matrices[-1]]
    assert names(shapes, ends, vectors) == ends + vectors
    assert names(shapes, matrices[1:-1]) == matrices[1:-1]


def test_another_model_gives_no_names():
    assert identify([model({"a": (3, 3), "b": (4, 3)})], [[(3, 3), (7, 3)]]) == [None, None]


def test_a_tied_weight_goes_by_its_first_name_whatever_parameters_are_called(tmp_path):
    table = Storage(noise(5, 3, dtype=np.float32))
    weights = {"table": tensor(table), "mixer": tensor(noise(4, 3)), "readout": tensor(table)}
    save_checkpoint(tmp_path / "c.pt", {"model": weights, "opt": soap_checkpoint([(5, 3)])})
    [layer] = opened(tmp_path / "c.pt").layers
    assert (layer.model_name, layer.weight.name) == ("table", "model/table")


def test_a_trainer_folder_gives_each_layer_its_weight(tmp_path):
    shapes = llama(2)
    matrices, _ = by_dimension(shapes)
    save_file({name: noise(*shapes[name]) for name in shapes}, tmp_path / "model.safetensors")
    save_checkpoint(tmp_path / "optimizer.pt", soap_checkpoint([shapes[n] for n in matrices]))
    layers = opened(tmp_path).layers
    assert [layer.model_name for layer in layers] == matrices
    assert [layer.weight.name for layer in layers] == [f"model/{name}" for name in matrices]


def test_an_optimiser_gets_the_weights_of_its_own_step(tmp_path):
    for step in ("000050", "000100"):
        save_checkpoint(tmp_path / f"model_{step}.pt", {"fc.weight": tensor(noise(4, 3))})
        save_checkpoint(tmp_path / f"optim_{step}_rank0.pt", soap_checkpoint([(4, 3)]))
    weights = [layer.weight.name for layer in opened(tmp_path).layers]
    assert weights == ["model_000050/fc.weight", "model_000100/fc.weight"]


def test_two_models_that_share_a_name_both_keep_their_weights(tmp_path):
    generator = {"fc.weight": tensor(noise(4, 3)), "up.weight": tensor(noise(2, 3))}
    critic = {"fc.weight": tensor(noise(5, 3))}
    save_checkpoint(tmp_path / "c.pt", {"net_g": generator, "net_d": critic})
    weights = opened(tmp_path / "c.pt").weights
    assert {name: entry.array.shape for name, entry in weights.items()} == {
        "net_g/fc.weight": (4, 3),
        "net_d/fc.weight": (5, 3),
        "up.weight": (2, 3),
    }


def test_the_weights_are_all_parameters_and_no_buffers_or_copies(tmp_path):
    parameters = {"fc.weight": (4, 3), "fc.bias": (4,), "cls_token": (1, 1, 3)}
    buffers = {"bn.running_var": (4,), "attn.bias": (1, 1, 2, 2)}
    saved = {name: tensor(noise(*shape)) for name, shape in (parameters | buffers).items()}
    save_checkpoint(tmp_path / "c.pt", {"model": saved, "ema": saved, "losses": tensor(noise(7))})
    assert set(opened(tmp_path / "c.pt").weights) == set(parameters)
