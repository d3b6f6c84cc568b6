"""What a command may do to the process that it runs in."""

from typing import NamedTuple


class Runtime(NamedTuple):
    """Every command is given one of the two below."""

    # In a process of its own kfac may start others, set their environment and draw progress.
    own_process: bool

    @property
    def returns_arrays(self) -> bool:
        """Whether a result holds the arrays that were made. Only a Python caller can use them."""
        return not self.own_process


COMMAND_LINE = Runtime(own_process=True)
LIBRARY = Runtime(own_process=False)
