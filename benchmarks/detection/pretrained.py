"""Looks for false alarms on short fine-tunes of real pretrained models.

    python benchmarks/detection/pretrained.py [--only PATTERN] [--scratch FOLDER]

Each model takes a few AdamW steps on tiny batches, and is saved three times as the Hugging Face
Trainer saves. Nothing is wrong with these runs, so an error that is printed is a false alarm.

It needs PyTorch and transformers, which downloads 2.2 GB into its cache (see HF_HOME). The
checkpoints of one model take up to 5 GB, and are deleted before the next is trained.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from zoo import alarms, one_line

import kfac_cli

SAVED_STEPS = 2, 4, 6
RATE = 5e-5  # the Trainer's default
BATCH = 2
LENGTH = 32  # tokens in a passage
MASKED_EVERY = 6  # BERT predicts about 15% of its tokens
IMAGE_SIDE = 224
WEIGHTS = "model.safetensors"

Batches = Iterator[dict[str, Tensor]]


def passages(tokenizer: Any) -> Tensor:
    """Return a batch of Python's documentation for each step: tokens [steps, BATCH, LENGTH]."""
    text = one_line(topics["objects"])
    count = SAVED_STEPS[-1] * BATCH * LENGTH
    tokens = tokenizer(text, truncation=True, max_length=count, return_tensors="pt").input_ids
    return tokens.view(-1, BATCH, LENGTH)


def next_token_batches(repository: str) -> Batches:
    """Yield passages that are their own labels. The model shifts them."""
    for tokens in passages(transformers.AutoTokenizer.from_pretrained(repository)):
        yield {"input_ids": tokens, "labels": tokens}


def masked_batches(repository: str) -> Batches:
    """Yield passages with some tokens masked, labelled with those tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    is_masked = torch.arange(LENGTH) % MASKED_EVERY == 1
    for tokens in passages(tokenizer):
        yield {
            "input_ids": tokens.masked_fill(is_masked, tokenizer.mask_token_id),
            "labels": tokens.masked_fill(~is_masked, -100),
        }


def continuation_batches(repository: str) -> Batches:
    """Yield the first halves of passages, labelled with the second."""
    for tokens in passages(transformers.AutoTokenizer.from_pretrained(repository)):
        first, second = tokens.chunk(2, dim=1)
        yield {"input_ids": first.contiguous(), "labels": second.contiguous()}


def image_batches(repository: str) -> Batches:
    """Yield images of random stripes: upright ones in class 0, and level ones in class 1."""
    for _ in range(SAVED_STEPS[-1]):
        upright = (2 * torch.rand(3, 1, IMAGE_SIDE) - 1).expand(3, IMAGE_SIDE, IMAGE_SIDE)
        yield {"pixel_values": torch.stack([upright, upright.mT]), "labels": torch.tensor([0, 1])}


class Model(NamedTuple):
    repository: str
    task: str  # completes the name of transformers' class AutoModelFor...
    batches: Callable[[str], Batches]


MODELS = {
    "distilgpt2": Model("distilbert/distilgpt2", "CausalLM", next_token_batches),
    "gpt2": Model("openai-community/gpt2", "CausalLM", next_token_batches),
    "bert": Model("google-bert/bert-base-uncased", "MaskedLM", masked_batches),
    "t5": Model("google-t5/t5-small", "Seq2SeqLM", continuation_batches),
    "vit": Model("google/vit-base-patch16-224", "ImageClassification", image_batches),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", next_token_batches),
}


def fine_tune(model: Model, run: Path) -> None:
    """Train `model`, and write `run`/checkpoint-<step> at each of SAVED_STEPS."""
    torch.manual_seed(0)
    loader = getattr(transformers, f"AutoModelFor{model.task}")
    network = loader.from_pretrained(model.repository, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(network.parameters(), lr=RATE, fused=True)
    log = []
    for step, batch in enumerate(model.batches(model.repository), start=1):
        optimizer.zero_grad()
        loss = network(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        log.append({"step": step, "loss": loss.item(), "learning_rate": RATE})
        if step in SAVED_STEPS:
            checkpoint = run / f"checkpoint-{step}"
            network.save_pretrained(checkpoint)
            torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
            state = {"global_step": step, "max_steps": SAVED_STEPS[-1], "log_history": log}
            (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    print("  losses:", *(f"{entry['loss']:.2f}" for entry in log), flush=True)


def link_weights(run: Path, folder: Path) -> None:
    """Make `folder` a run that holds only the weights of `run`."""
    for checkpoint in run.iterdir():
        (folder / checkpoint.name).mkdir(parents=True)
        (folder / checkpoint.name / WEIGHTS).hardlink_to(checkpoint / WEIGHTS)


def report(title: str, command: Callable[..., kfac_cli.Result], source: Path) -> None:
    """Print what `command` raises on `source`."""
    raised = alarms(command, source)
    print(f"  {title}: {len(raised)} raised", flush=True)
    for alarm in raised:
        print(f"    {alarm.kind} {one_line(alarm.text)}", flush=True)


def try_model(model: Model, folder: Path) -> None:
    """Fine-tune `model` in `folder`, and print what each command raises."""
    run = folder / "run"
    weights = folder / "weights"
    fine_tune(model, run)
    link_weights(run, weights)
    downloaded = Path(transformers.utils.cached_file(model.repository, WEIGHTS))
    report("check, as downloaded", partial(kfac_cli.check, allow_empty=True), downloaded)
    report("check, last checkpoint", kfac_cli.check, run / f"checkpoint-{SAVED_STEPS[-1]}")
    report("history", kfac_cli.history, run)
    report("history, weights alone", kfac_cli.history, weights)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="*", metavar="PATTERN", help=", ".join(MODELS))
    parser.add_argument("--scratch", type=Path, metavar="FOLDER", help="where checkpoints go")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, model in MODELS.items():
        if fnmatch(name, arguments.only):
            print(name, flush=True)
            with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
                try_model(model, Path(folder))


if __name__ == "__main__":
    main()
