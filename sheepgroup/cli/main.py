"""The `sheepgroup` command: finds the subcommand, and turns each failure into a sentence and a status."""

import gc
import logging
import os
import signal
import sys
from typing import NoReturn

import click

from sheepgroup import __version__
from sheepgroup.cli.options import Noun
from sheepgroup.cli.output import say_to_stderr
from sheepgroup.errors import SheepgroupError
from sheepgroup.logs import logs_json
from sheepgroup.streams import make_output_wait

_YOUNG_OBJECTS = 20_000
"""Collections at the default of 700 cost a command much, and find nothing in its imports."""
_SUBCOMMANDS = {
    "serve": "sheepgroup.cli.serve:serve",
    "doctor": "sheepgroup.cli.doctor:doctor",
    "dev": "sheepgroup.cli.dev:dev",
    "cluster": "sheepgroup.cli.cluster:cluster",
    "node": "sheepgroup.cli.node:node",
    "epoch": "sheepgroup.cli.epoch:epoch",
    "lock": "sheepgroup.cli.lock:lock",
    "object": "sheepgroup.cli.object:object",
    "key": "sheepgroup.cli.key:key",
    "completion": "sheepgroup.cli.completion:completion",
}


@click.group(cls=Noun, elsewhere=_SUBCOMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def sheepgroup() -> None:
    """Cluster membership and epochs for distributed storage.

    To try it, run `sheepgroup dev`. When something is wrong, start with `sheepgroup cluster info`.
    """


def main() -> NoReturn:
    # gRPC's own log would repeat, in its words, each failure that we explain in ours.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    gc.set_threshold(_YOUNG_OBJECTS)
    make_output_wait()
    status = _run()
    gc.freeze()  # Spares the exit a collection, which is a good part of a short command's time.
    sys.exit(status)


def _run() -> int:
    try:
        status = sheepgroup.main(prog_name="sheepgroup", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        return _fail(error.format_message() + hint, error.exit_code)
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except SheepgroupError as error:
        return _fail(str(error), error.exit_status)
    except OSError as error:
        return _fail(f"Cannot use {error.filename or 'the input or output'}: {error.strerror or error}.", 1)
    except click.Abort, KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status if isinstance(status, int) else 0


def _fail(message: str, status: int) -> int:
    if logs_json():
        logging.getLogger(__name__).error("%s", message)
    else:
        say_to_stderr(message)
    return status
