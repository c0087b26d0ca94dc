"""Starts shell_server.py under another name than Python's, since users end their own programs with `pkill python`."""

import os
import sys

ALIAS = "/gpufab/run/gpufab-shell"

if __name__ == "__main__":
    if not os.path.islink(ALIAS):
        os.symlink(os.path.realpath(sys.executable), ALIAS)
    server = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shell_server.py")
    os.execv(ALIAS, [ALIAS, "-ESB", server, *sys.argv[1:]])
