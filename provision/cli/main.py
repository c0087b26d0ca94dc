"""The `gpufab` command. Every verb is defined once, as a click command, and `fab` gets it from here."""

import atexit
import contextlib
import gc
import resource
import signal
import sys
from collections.abc import Sequence

import click

from provision.cli import output, verbose
from provision.cli.common import Invocation, inventory_option, json_option
from provision.cli.verbs import Verbs
from provision.shared.errors import GpufabError, InputError, Terminated

_OPEN_FILES = 10_240  # the most that macOS grants


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@inventory_option
@json_option
@click.version_option(package_name="gpufab")
def gpufab() -> None:
    """Provision GPU machines over SSH, and run multi-node training jobs on them."""


verbose.add_option(gpufab)
gpufab.commands = Verbs()


def _allow_many_connections() -> None:
    """Raise the open-file limit (usually 1,024, or 256 on macOS). A run has up to two connections per node."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < limit:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def run(arguments: Sequence[str], invocation: Invocation) -> int:
    """Run one verb and return its exit code."""
    atexit.register(gc.freeze)  # a last collection would only delay the exit
    _allow_many_connections()
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # not under nohup
            signal.signal(signal_number, _terminate)
    try:
        return int(gpufab.main(arguments, invocation.program, standalone_mode=False, obj=invocation) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        output.say(error.format_message())
        return 2
    except click.UsageError as error:
        verb = error.ctx.command_path if error.ctx else invocation.program
        return fail(InputError(error.format_message(), f"See `{verb} --help`."), _wants_json(arguments))
    except GpufabError as error:
        return fail(error, _wants_json(arguments))
    except click.Abort:
        output.say("Interrupted.", err=True)
        return 130


def _terminate(*_: object) -> None:
    raise Terminated


def _wants_json(arguments: Sequence[str]) -> bool:
    if "--" in arguments:
        arguments = arguments[: arguments.index("--")]
    return "--json" in arguments


def fail(error: GpufabError, as_json: bool = False) -> int:
    fix = f"\nNext: {error.fix}" if error.fix else ""
    message = output.bounded(error.cause) + output.bounded(fix)
    output.say(f"{click.style('error:', fg='red', bold=True)} {message}", err=True)
    if as_json:
        output.say_json(event="error", cause=error.cause, fix=error.fix)
    return error.exit_code


def main() -> None:
    sys.exit(run(sys.argv[1:], Invocation()))
