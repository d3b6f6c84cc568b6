"""The loss of a run, as one series of one kind."""

from kfac_cli.commands.history.run import Run


def losses_by_checkpoint(run: Run) -> list[float | None]:
    """Return the loss at each checkpoint, or None where it saved none."""
    return [checkpoint.records.loss for checkpoint in run.checkpoints]
