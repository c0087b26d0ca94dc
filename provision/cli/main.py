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
from provision.cli.bootstrap import bootstrap
from provision.cli.bundle import bundle
from provision.cli.burn_in import burn_in
from provision.cli.cache import cache
from provision.cli.common import Invocation, inventory_option, json_option
from provision.cli.completion import add_completers, completion
from provision.cli.doctor import doctor
from provision.cli.drain import drain
from provision.cli.explain import explain
from provision.cli.image import image
from provision.cli.inventory import init, inventory
from provision.cli.jobs import jobs, logs, stop
from provision.cli.kubeconfig import kubeconfig
from provision.cli.lab import lab
from provision.cli.maintenance import reboot, upgrade
from provision.cli.membership import remove, reset, trust
from provision.cli.notify import notify
from provision.cli.release import release
from provision.cli.render import render
from provision.cli.run import run_everywhere
from provision.cli.scaling import scaling
from provision.cli.shell import shell
from provision.cli.ssh_config import ssh_config
from provision.cli.status import status
from provision.cli.train import resume, train
from provision.cli.upload import upload
from provision.cli.usage import usage
from provision.cli.wait import wait
from provision.shared.errors import GpufabError, InputError, Terminated

_OPEN_FILES = 10_240  # the most that macOS grants


@click.group(
    commands=[
        init,
        inventory,
        bootstrap,
        upload,
        train,
        jobs,
        logs,
        stop,
        wait,
        resume,
        doctor,
        explain,
        status,
        usage,
        scaling,
        burn_in,
        render,
        kubeconfig,
        shell,
        ssh_config,
        run_everywhere,
        image,
        cache,
        bundle,
        drain,
        upgrade,
        reboot,
        release,
        notify,
        trust,
        remove,
        reset,
        lab,
        completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@inventory_option
@json_option
@click.version_option(package_name="gpufab")
def gpufab() -> None:
    """Provision GPU machines over SSH, and run multi-node training jobs on them."""


verbose.add_option(gpufab)
add_completers(gpufab)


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
