"""`cfjax audit`, `cfjax counterfactual` and `cfjax predict`."""

import argparse
import contextlib
import io
import itertools
import sys
import warnings

from cfjax._checks import check_share
from cfjax._files import replacing
from cfjax.cli import arguments, commands, files, runtime
from cfjax.cli.job import Job, say

_FAILED = 3  # an error exits with 1, and a wrong flag with 2


def main() -> None:
    """Runs the command line. A problem that the user can fix takes one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # what the terminal cannot show is escaped
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = arguments.parser().parse_args()
    runtime.configure()
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        failure = run(flags)
    except Exception as error:
        if notes := getattr(error, "__notes__", ()):  # the user's model raised it
            sys.exit(f"error: {error!r}. {' '.join(notes)}")
        if isinstance(error, ValueError | TypeError | LookupError | OSError | FloatingPointError):
            sys.exit(f"error: {error}")
        raise
    except KeyboardInterrupt:
        sys.exit(130)
    if failure:
        say(f"failed: {failure}")
        sys.exit(_FAILED)


def run(flags: argparse.Namespace) -> str | None:
    """Does one command, and says why the model fails the audit's limit, if it does.

    The outputs are opened before the work, and complete before any printing.
    """
    _check(flags)
    paths = [*filter(None, (flags.out, getattr(flags, "json", None)))]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("--json and --out must differ")
    for path, source in itertools.product(paths, (flags.file, getattr(flags, "fit_on", None))):
        if source and path.exists() and source.exists() and path.samefile(source):
            flag = "--out" if path is flags.out else "--json"
            raise ValueError(f"{flag} would overwrite the input {source}")
    job = Job(flags)
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(replacing(path)) for path in paths]
        summary, failure = getattr(commands, flags.command)(job, *opened)
    print(f"{summary}\nWrote {' and '.join(map(str, paths))}")
    return failure


def _check(flags: argparse.Namespace) -> None:
    """Refuses flags that cannot go together, before anything is read."""
    given = {
        name for name, value in vars(flags).items() if value is not None and value is not False
    }
    if not flags.sensitive:
        raise ValueError("--sensitive must name a column")
    if flags.command != "audit":
        files.check_writable(flags.out)
    if flags.command != "counterfactual" and not given & {"model", "target", "decisions"}:
        raise ValueError("give a --model, or a --target to train a default one on")
    if "decisions" in given and (needs := given & {"model", "max_effect"}):
        flag = min(needs).replace("_", "-")
        raise ValueError(f"--decisions stands for a model, so it cannot go with --{flag}")
    if "unaware" in given and "max_effect" not in given:
        raise ValueError("--unaware needs --max-effect")
    for name in given & {"max_effect", "fail_above"}:
        if not getattr(flags, name) >= 0:
            raise ValueError(f"--{name.replace('_', '-')} must be 0 or more")
    check_share("--strength", getattr(flags, "strength", 1))
