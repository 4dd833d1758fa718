"""The command group, and the one place where errors become a line and an exit status."""

import sys
from typing import Any

import click

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.markup import one_line
from bbt_ipt.core.wording import in_flags
from bbt_ipt_cli import chatting, comparing, console, evaluating, inspecting, msf, tuning, using
from bbt_ipt_cli.reporting import reporting

_GO_ON = "Repeat the command with --resume to go on."
_OR_FINISH = f"{_GO_ON} With --finish instead, the best result so far becomes a finished run."
_AFTER_A_STOP = {"ist": _OR_FINISH, "bake": _OR_FINISH, "baseline": _GO_ON, "msf": _GO_ON, "sweep": _GO_ON}


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    @in_flags()
    def invoke(self, context: click.Context) -> Any:
        try:
            with reporting():
                return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except BbtIptError as error:
            raise click.ClickException(one_line(error)) from error
        except OSError as error:
            where = f" for {error.filename}" if error.filename else ""
            raise click.ClickException(
                one_line(f"{error.strerror or error}{where}. Check the path and disk.")
            ) from error
        except KeyboardInterrupt:
            click.echo(f"Stopped. {_AFTER_A_STOP.get(context.invoked_subcommand or '', '')}".strip(), err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="bbt-ipt")
def main() -> None:
    """Adapt a frozen language model to a new task with forward passes only."""


for command in (
    tuning.ist,
    tuning.bake,
    chatting.chat,
    evaluating.evaluate,
    using.predict,
    using.export,
    inspecting.inspect,
    msf.msf,
    tuning.baseline,
    comparing.get_tasks,
    comparing.sweep,
    comparing.compare,
    using.serve,
):
    assert command.callback
    command.callback = console.keeping_stdout(command.callback)
    main.add_command(command)
