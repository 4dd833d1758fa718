"""The command group, and the one place where errors become a line and an exit status."""

import sys
from typing import Any

import click

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.markup import one_line
from bbt_ipt.core.wording import in_flags
from bbt_ipt_cli import comparing, evaluating, inspecting, msf, tuning, using
from bbt_ipt_cli.console import reporting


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
            resumable = context.invoked_subcommand in ("ist", "baseline", "msf", "sweep")
            click.echo("Stopped." + " Repeat the command with --resume to go on." * resumable, err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="bbt-ipt")
def main() -> None:
    """Adapt a frozen language model to a new task with forward passes only."""


for command in (
    tuning.ist,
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
    main.add_command(command)
