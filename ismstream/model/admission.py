"""The permission of a job's attempt to do what others can see."""

from collections.abc import Callable
from contextlib import AbstractContextManager

# Entering it raises if the attempt has been abandoned. While it is held, no later attempt begins.
Admission = Callable[[], AbstractContextManager[None]]
