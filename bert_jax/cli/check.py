"""Try each part of a run on these devices, and predict its hours. Start it on every host."""

import argparse
import json
import shlex
import traceback
from typing import NoReturn

from bert_jax.checking.report import Report
from bert_jax.config import Draft, get_config, with_flags
from bert_jax.errors import UserError, is_for_user
from bert_jax.runtime import process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", required=True, help="as for main; so is --config.KEY=VALUE")
    add("--workdir", help="as for main; the check leaves it as it found it")
    add("--json", action="store_true", help="print JSON")
    parser.set_defaults(keys=[])


def run(args: argparse.Namespace) -> None:
    draft = Draft(with_flags(get_config(args.config), args.keys))
    if draft["mode"] != "train":
        raise UserError(f"mode is {draft['mode']}, and only training is checked. Remove it.")
    import jax

    from bert_jax.checking.check import check
    from bert_jax.runner.run import checked_workdir
    from bert_jax.runtime import hosts, signals

    workdir = checked_workdir(draft, args.workdir)
    flags = [f"--config={args.config}", f"--workdir={workdir}", *args.keys]
    report = Report(f"bert-jax check {shlex.join(flags)}")

    def show() -> None:
        print(json.dumps(report.as_json(), indent=2) if args.json else report.as_text(), flush=True)

    def failure() -> UserError:
        return UserError(f"The check failed at: {', '.join(report.failures)}. See its report.")

    def fail_alone(error: Exception) -> NoReturn:
        """The other hosts are absent, or may be waiting for this one."""
        report.add("failed", _explained(error))
        show()
        hosts.leave(failure())

    try:
        process.tune(join_hosts=lambda: hosts.start(if_missing=fail_alone))
        with signals.raised():  # So that the check removes its files.
            check(report, draft, workdir)
    except (KeyboardInterrupt, SystemExit):
        if jax.distributed.is_initialized():
            hosts.leave(UserError("The check was stopped."))
        raise
    except Exception as error:
        if jax.distributed.is_initialized() and not isinstance(error, hosts.OnAllHosts):
            if hosts.is_first():
                fail_alone(error)
            where = f"On {hosts.name()}, the check failed at {report.stage}"
            hosts.leave(UserError(f"{where}: {_explained(error)}"))
        report.add("failed", _explained(error))
    hosts.wait("the check's files are removed")
    if hosts.is_first():
        show()
    if report.failures:
        raise failure()


def _explained(error: Exception) -> str:
    if is_for_user(error):
        return str(error)
    traceback.print_exception(error)
    first_line = str(error).partition("\n")[0][:300]
    return (
        f"{type(error).__name__}: {first_line}\nThis is a fault in bert_jax or in a library. "
        "Please report it, with this report and the traceback above."
    )
