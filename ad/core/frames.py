"""Where the user's code now is, for errors and warnings."""

import sys
from types import FrameType

_OURS = "pullback", "contextlib", "numpy"


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this package, and its stack level as seen by our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line() -> str:
    """The file and line of the user's code that is now running."""
    frame = user_frame()[0]
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
