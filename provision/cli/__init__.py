"""The two command-line front ends, `gpufab` and `fab`. All printing happens here."""

import gc
import sys
from types import TracebackType

_print_traceback = sys.excepthook


def _report_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if issubclass(kind, KeyboardInterrupt):
        print("Interrupted.", file=sys.stderr)
    else:
        _print_traceback(kind, error, traceback)


# Set here, before any other import, because Ctrl-C may come while the verbs are still being imported.
sys.excepthook = _report_uncaught
gc.set_threshold(300_000)  # imports make about 200,000 objects, and no garbage
