"""What the name of a file or a folder says about the checkpoint that it belongs to."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from kfac_cli.sources.formats.foreign import ARRAY_EXTENSIONS

EXTENSION = re.compile(
    r"(\.(npy|npz|h5|hdf5?|mat|safetensors|pth?|ckpt|msgpack|pkl|pickle|joblib|bin|tar|index|json"
    r"|gz|bz2|xz|zst|zip))+$",
    re.I,
)
# Besides the usual extensions, Flax writes `checkpoint_100` and accelerate `scheduler.bin`.
READABLE = re.compile(rf"{ARRAY_EXTENSIONS.pattern}|\.(bin|tar)$|^[^.]*$|\d$", re.I)
LOG = re.compile(r"tfevents|\.(log|out|err)\b", re.I)
# Trainers write under such a name, and rename the result once it is whole.
UNFINISHED = re.compile(r"^te?mp[-_]checkpoint|[-_.](te?mp|partial|incomplete)([-_]\d+)?$", re.I)

# A rank's or a shard's number. `optim_400_1` has one with no word before it.
RANK = (
    r"(?:(?<![a-z])(?:rank|shard|part|[tpmd]p|world_size|(?:mp|pp|dp)_rank)[-_=]?\d+"
    r"|(?<=mp_rank_\d\d)_\d+|(?<=random_states)_\d+|(?<=rng_state)_\d{1,2}(?!\d)|\d+-of-\d+)"
)
BARE_RANK = re.compile(r"(optim.*\d{3})_(\d{1,2})$", re.I)
WORD = re.compile(r"[^\W_]+")
NUMBER = r"(?P<word>[a-z]*)(?P<gap>[-_=. ]*)(?P<number>\d+(?:\.\d+)?(?:e-\d+)?(?:[kmb](?![a-z]))?)"
TOKEN = re.compile(rf"(?P<rank>[a-z]*[-_. ]*{RANK})|{NUMBER}", re.I)
# `1000_steps` marks its number from behind.
STEPS_BEHIND = re.compile(r"(?<![\d.])(\d+)[-_]?steps(?![-_=]?\d)", re.I)
NO_NUMBER = re.compile(r"(?<=loss)[-_=]?(nan|inf)", re.I)

# The words that may stand before a number. Composer writes `ep3-ba500`.
STEP_WORD = re.compile(r".*(step|iter|iteration|update)s?|it|ba")
SAVE_WORD = re.compile(r".*(ckpt|chkpt|checkpoint)s?")
EPOCH_WORD = re.compile(r".*epochs?|ep?")
METRIC_WORD = re.compile(r".*(loss|acc|accuracy|ppl|score|bleu|reward|wer)")
SETTING_WORD = re.compile(r"seed|version|v|fold|trial|lr|bs|fp|bf")
LIMIT = re.compile(r"(max|total|warmup)[-_]?[a-z]*$", re.I)

# The words that say which part of a checkpoint a file holds.
WEIGHTS = re.compile(r"models?|weights|net|network|params")
OPTIMISER = re.compile(r"optim[a-z]*|opt")
AVERAGE = re.compile(r"ema|swa")
ACCESSORY = re.compile(r"sched[a-z]*|rng|random|scaler|args|tokenizer|vocab|dataloader|sampler")
FILLER = re.compile(
    r"states?|dict|pytorch|adapter|train(er|ing)?|meta(data)?|config|extra|lr|and|ckpt|checkpoint"
)
# Those that name a second copy of a checkpoint, or a last save.
LABEL = re.compile(r"best|last|latest|final")


class Name(NamedTuple):
    """The meaning of a name. The examples are for `gpt_optim_step100_rank0.pt`."""

    kind: str  # what stays the same from one checkpoint to the next: `gpt_optim_rank0`
    words: tuple[str, ...]  # those of `kind`, less any rank: gpt, optim
    step: int | None = None  # a number that is marked as a step
    save: int | None = None  # one after `ckpt` or `checkpoint`, which may count saves
    epoch: int | None = None
    numbers: tuple[int, ...] = ()  # whole numbers that nothing explains
    is_attached: bool = False  # those are the ends of words, as in `resnet50` or `model400`

    @property
    def is_marked(self) -> bool:
        """Whether a word says that its number is a place in a run."""
        return (self.step, self.save, self.epoch) != (None, None, None)

    @property
    def place(self) -> tuple[int, ...]:
        """The numbers that the files of one checkpoint share, the epoch first. It may be empty."""
        within = self.numbers
        if self.step is not None:
            within = (self.step,)
        elif self.save is not None:
            within = (self.save, *self.numbers)
        return within if self.epoch is None else (self.epoch, *within)

    @property
    def tag(self) -> str:
        """The words that are the run's own, and name no part of a checkpoint: `gpt`."""
        parts = WEIGHTS, OPTIMISER, AVERAGE, ACCESSORY, FILLER
        return "_".join(word for word in self.words if not any(x.fullmatch(word) for x in parts))

    @property
    def label(self) -> str:
        """`best`, `last` or the like, if it has such a word."""
        return "_".join(word for word in self.words if LABEL.fullmatch(word))

    @property
    def is_accessory(self) -> bool:
        """Whether it names only a scheduler, random states or the like."""
        return self.has(ACCESSORY) and not (self.tag or self.has(WEIGHTS) or self.has(OPTIMISER))

    def has(self, pattern: re.Pattern[str]) -> bool:
        """Return whether one of its words matches `pattern`."""
        return any(pattern.fullmatch(word) for word in self.words)


@dataclass
class _Numbers:
    """The numbers of one name, as they are met."""

    keeps_attached: bool = False  # the ends of words belong to the kind, as in `fc1_A_400`
    marked: dict[str, int] = field(default_factory=dict)  # by their fields in Name
    free: list[int] = field(default_factory=list)
    attached: list[int] = field(default_factory=list)

    def take(self, token: re.Match[str]) -> str:
        """Record a TOKEN's number, and return what of the token belongs to the name's kind."""
        if token["rank"]:
            return token[0]
        word = token["word"].lower()
        if SETTING_WORD.fullmatch(word) or LIMIT.search(token.string[: token.end("word")]):
            return token[0]
        if METRIC_WORD.fullmatch(word):
            return "_"
        if token["number"].isdecimal():
            number = int(token["number"])
            for key, pattern in ("step", STEP_WORD), ("save", SAVE_WORD), ("epoch", EPOCH_WORD):
                if pattern.fullmatch(word):
                    self.marked.setdefault(key, number)
                    return f"{word}_" if key == "save" else "_"
            if word and not token["gap"]:
                self.attached.append(number)
                if self.keeps_attached:
                    return token[0]
            else:
                self.free.append(number)
        return token["word"] + "_"


def parse(name: str) -> Name:
    """Return what the name of a file or a folder, without its path, means."""
    text = EXTENSION.sub("", name)
    text = NO_NUMBER.sub("0.0", text)
    text = STEPS_BEHIND.sub(r"_step\1", text)
    text = BARE_RANK.sub(r"\1_rank\2", text)
    numbers = _Numbers(keeps_attached=True)
    rest = TOKEN.sub(numbers.take, text)
    is_attached = not numbers.free and not numbers.marked
    if is_attached:
        rest = TOKEN.sub(_Numbers().take, text)
    rankless = re.sub(RANK, "_", rest.lower())
    return Name(
        kind="_".join(WORD.findall(rest)),
        words=tuple(WORD.findall(rankless)),
        step=numbers.marked.get("step"),
        save=numbers.marked.get("save"),
        epoch=numbers.marked.get("epoch"),
        numbers=tuple(numbers.attached if is_attached else numbers.free),
        is_attached=is_attached,
    )


def is_record(name: str) -> bool:
    """Return whether a file of this name is JSON, in which trainers keep their records."""
    return name.lower().endswith(".json")


def may_hold_arrays(name: str) -> bool:
    """Return whether a file of this name is worth opening."""
    if ARRAY_EXTENSIONS.search(name):
        return True
    return bool(READABLE.search(name)) and not LOG.search(name)
