"""Lists the healthy and the faulty runs, and draws the settings of each from a seed.

In a scenario, a list offers several values for a setting, and the seed draws one of them.
"""

import random
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Settings:
    """What an operator chooses for a run."""

    model: str  # "gpt", "llama", "moe", "convnet" or "mlp"
    width: int
    optimizer: str  # "adamw", "sgd", "muon", "soap" or "shampoo"
    rate: float  # as a multiple of the rate that suits the optimiser
    betas: tuple[float, float]
    weight_decay: float
    decays_vectors: bool  # otherwise biases and gains are in a group without decay
    schedule: str  # see `stepping.rate_share`, or "one_cycle"
    clips: bool  # whether the gradient's norm is clipped to 1
    manner: str  # a key of `saving.MANNERS`
    interval: int  # steps from one checkpoint to the next
    checkpoints: int
    irregular: bool = False  # saves at step 0, and then at random steps
    keeps: int | None = None  # how many of the last checkpoints are kept, or None for all
    rate_error: float = 1.0  # multiplies the rate
    epsilon: float = 1e-8
    precision: str = "float32"  # "bfloat16" weights, or autocast: "float16" or "float16_scaled"
    data: str = "usual"  # see `examples.draw_batch`
    pretrained: bool = False
    zero_heads: bool = False  # the head and the projections into the residual stream start at 0
    zero_gradients: bool = False  # an unused weight's gradient is zero, and not None
    frozen: tuple[str, ...] = ()  # globs on the names of parameters
    thaws: bool = False  # the `frozen` globs are released one by one, at even intervals
    omits_frozen: bool = False  # the optimiser is given the trainable parameters alone
    detached: tuple[str, ...] = ()  # modules whose output is cut from the graph
    loads_model: bool = True  # at a resume
    loads_optimizer: bool = True
    swaps_blocks: bool = False  # the optimiser is given the two blocks in the other order

    @property
    def steps(self) -> int:
        return self.interval * self.checkpoints


@dataclass(frozen=True)
class Scenario:
    """A kind of run: its settings, and a change to them that is a mistake if `faulty`."""

    name: str
    settings: dict[str, Any]
    change: dict[str, Any] | None = None  # an empty one is a restart that changes nothing
    # The change holds from a "resume" at a checkpoint, from "between" two, or from the "start".
    # A "late" one comes with a resume at the third checkpoint from the end.
    # A "gradual" one holds from the start too, but does its harm little by little.
    onset: str = "resume"
    faulty: bool = False
    loss_may_rise: bool = False  # the held-out loss rises by design


@dataclass(frozen=True)
class Experiment:
    """A scenario with everything drawn. Steps up to `onset` use `before`, and the rest `after`."""

    scenario: Scenario
    seed: int  # of the weights and the batches
    before: Settings
    after: Settings
    onset: int
    saved_steps: list[int]


WITH_LOSS = ["plain_with_loss", "nanogpt", "nanochat", "trainer"]
WITHOUT_LOSS = ["plain", "split", "lightning"]
DEFAULTS: dict[str, Any] = {
    "model": ["gpt", "llama"],
    "width": [16, 24, 32],
    "optimizer": ["adamw", "adamw", "soap", "muon"],
    "rate": [0.6, 0.8, 1.0, 1.3, 1.6],
    "betas": [(0.9, 0.95), (0.9, 0.99), (0.9, 0.999), (0.95, 0.95)],
    "weight_decay": [0.01, 0.1],
    "decays_vectors": [False, True],
    "schedule": ["cosine", "wsd", "constant"],
    "clips": [False, True],
    "manner": WITH_LOSS + WITHOUT_LOSS,
    "interval": [25, 30, 40],
    "checkpoints": [7, 8, 9],
}

ADAMW = {"optimizer": "adamw"}
SOAP = {"optimizer": "soap"}
MUON = {"optimizer": "muon"}
ADAPTIVE = {"optimizer": ["adamw", "soap"]}
CONVNET = {"model": "convnet", "optimizer": "sgd", "weight_decay": [1e-4, 5e-4]}
MLP = {"model": "mlp", "optimizer": "adamw"}
MOE = {"model": "moe", **ADAPTIVE}
FINE_TUNING = {"model": "gpt", "optimizer": "adamw", "pretrained": True, "data": "code"}
WEIGHTS_ALONE = {"manner": "weights"}
LAST_THREE = {"keeps": 3}
NO_DECAY = {"weight_decay": 0.0}

RATE_TYPO = {"rate_error": [10, 30, 100]}
LONG_WARM_UP = {"schedule": "ramp", "rate_error": [60, 100, 150]}
# Attention's logits pass 65504, the most that float16 holds, only at a far higher rate.
OVERFLOW = {"schedule": "ramp", "rate_error": [200, 300]}

HEALTHY = [
    Scenario("cosine", {"schedule": "cosine", "model": "gpt", **ADAMW}),
    Scenario("wsd", {"schedule": "wsd", **MUON}),
    Scenario("constant", {"schedule": "constant", "model": "llama", **SOAP}),
    Scenario("warm_restarts", {"schedule": "restarts"}),
    Scenario("step_decay", {"schedule": "steps", **CONVNET}),
    Scenario("one_cycle", {"schedule": "one_cycle", **CONVNET, "optimizer": ["sgd", "adamw"]}),
    Scenario("shampoo", {"model": ["convnet", "mlp"], "optimizer": "shampoo", **NO_DECAY}),
    Scenario("shampoo_transformer", {"optimizer": "shampoo", "width": 16, **NO_DECAY}),
    Scenario("strong_decay", {"weight_decay": [0.5, 1.0], "decays_vectors": False}),
    Scenario("no_decay", NO_DECAY),
    Scenario("zero_heads", {"zero_heads": True}),
    Scenario("bfloat16", {"precision": "bfloat16", **ADAMW}),
    Scenario("float16", {"precision": "float16_scaled", "width": 16, **ADAMW}),
    Scenario("long", {**MLP, "interval": [500, 600], "checkpoints": [10, 12]}),
    Scenario("weights_alone", WEIGHTS_ALONE),
    Scenario("last_three", LAST_THREE),
    Scenario("irregular", {"irregular": True}),
    Scenario("resume", {}, change={}),
    Scenario("data_change", {}, {"data": "mixed"}, onset="between", loss_may_rise=True),
    Scenario("rare_expert", MOE),
    Scenario("rare_expert_zeros", {**MOE, "zero_gradients": True}),
    Scenario(
        "frozen_backbone",
        {**FINE_TUNING, "frozen": ("w?e.*", "h.0.*"), "omits_frozen": [False, True]},
    ),
    Scenario("unfreezing", {**FINE_TUNING, "frozen": ("h.1.*", "h.0.*", "w?e.*"), "thaws": True}),
    Scenario(
        "overfitting",
        {**FINE_TUNING, "data": "little_code", "rate": [0.1, 0.2, 0.5], "manner": WITH_LOSS},
        loss_may_rise=True,
    ),
]

MISTAKES = [
    Scenario("rate_high", {}, {"rate_error": [100, 200]}, onset="start"),
    Scenario("slow_divergence", {**ADAMW, **NO_DECAY}, LONG_WARM_UP, onset="gradual"),
    Scenario("slow_divergence_soap", {**SOAP, **NO_DECAY}, LONG_WARM_UP, onset="gradual"),
    Scenario(
        "slow_divergence_last_three",
        {**ADAMW, **NO_DECAY, **LAST_THREE},
        LONG_WARM_UP,
        onset="gradual",
    ),
    Scenario(
        "logit_growth",
        {**ADAMW, **NO_DECAY, "schedule": "constant", "interval": [80, 100]},
        {"rate_error": [35, 50]},
        onset="gradual",
    ),
    Scenario("rate_typo", {}, RATE_TYPO),
    Scenario("rate_typo_convnet", CONVNET, {"rate_error": [100, 1000]}),
    Scenario(
        "rate_typo_shampoo",
        {**MLP, "optimizer": "shampoo", **NO_DECAY},
        {"rate_error": [100, 1000]},
    ),
    Scenario("rate_typo_weights_alone", {**ADAMW, **WEIGHTS_ALONE}, {"rate_error": 100}),
    Scenario(
        "rate_typo_last_three", {**ADAMW, **LAST_THREE}, {"rate_error": [30, 100]}, onset="late"
    ),
    Scenario("decay_typo", {"weight_decay": 0.1}, {"weight_decay": 10.0}),
    Scenario("decay_typo_convnet", CONVNET, {"weight_decay": [0.1, 0.5]}),
    Scenario("epsilon_huge", ADAPTIVE, {"epsilon": [0.1, 1.0]}, onset="start"),
    Scenario("epsilon_typo", ADAMW, {"epsilon": [1.0, 1e8]}),
    Scenario("rate_zero", {}, {"schedule": "zero"}),
    Scenario(
        "float16_overflow",
        {"precision": "float16", "width": 16, **ADAMW, **NO_DECAY},
        OVERFLOW,
        onset="gradual",
    ),
    Scenario(
        "float16_scale_falls",
        {"precision": "float16_scaled", "width": 16, **ADAPTIVE, **NO_DECAY},
        OVERFLOW,
        onset="gradual",
    ),
    Scenario(
        "bfloat16_rounding",
        {**MLP, "rate": [0.01, 0.02], "interval": [400, 500]},
        {"precision": "bfloat16"},
        onset="start",
    ),
    Scenario("optimizer_lost", {}, {"loads_optimizer": False}),
    Scenario("model_lost", {}, {"loads_model": False}, onset="late"),
    Scenario(
        "layer_frozen",
        {**CONVNET, "optimizer": ["sgd", "adamw"]},
        {"frozen": [("conv2.*",), ("conv?.*",)]},
    ),
    Scenario("layer_detached", {"model": "gpt"}, {"detached": [("h.0",), ("h.1",)]}),
    Scenario("reordered", ADAPTIVE, {"swaps_blocks": True}),
    Scenario("corrupt_data", {}, {"data": "corrupt"}, onset="between"),
]

SCENARIOS = HEALTHY + [replace(scenario, faulty=True) for scenario in MISTAKES]


def draw_values(offers: dict[str, Any], chance: random.Random) -> dict[str, Any]:
    """Return `offers` with each list replaced by one of its values."""
    values = {}
    for name, offer in offers.items():
        values[name] = chance.choice(offer) if isinstance(offer, list) else offer
    return values


def draw_saved_steps(settings: Settings, chance: random.Random) -> list[int]:
    """Return the steps at which the run saves, in order."""
    if not settings.irregular:
        return list(range(settings.interval, settings.steps + 1, settings.interval))
    between = chance.sample(range(1, settings.steps), settings.checkpoints - 2)
    return [0, *sorted(between), settings.steps]


def draw_onset(
    scenario: Scenario, settings: Settings, saved_steps: list[int], chance: random.Random
) -> int:
    """Return the last step before the change. At least two checkpoints follow a resume."""
    if scenario.change is None or scenario.onset in ("start", "gradual"):
        return 0
    if scenario.onset == "late":
        return saved_steps[-3]
    checkpoint = chance.choice(saved_steps[1:-3])
    if scenario.onset == "between":
        return checkpoint + chance.randrange(1, settings.interval)
    return checkpoint


def draw_experiment(scenario: Scenario, seed: int) -> Experiment:
    """Return the experiment that `seed` makes of `scenario`, whatever other scenarios there are."""
    chance = random.Random(f"{scenario.name} {seed}")
    before = Settings(**draw_values(DEFAULTS | scenario.settings, chance))
    if before.optimizer == "muon" and before.manner == "trainer":
        # Muon runs beside AdamW, and the Trainer saves only one optimiser.
        before = replace(before, manner="nanochat")
    after = replace(before, **draw_values(scenario.change or {}, chance))
    saved_steps = draw_saved_steps(before, chance)
    onset = draw_onset(scenario, before, saved_steps, chance)
    return Experiment(scenario, chance.getrandbits(32), before, after, onset, saved_steps)
