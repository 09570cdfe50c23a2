"""Where the `killcord` command starts. What a shell agent says for each action is spared the loading of click."""

import os
import sys

from killcord.errors import EXIT_ERROR, KillcordError


def main() -> None:
    if sys.argv[1:2] in (["act"], ["done"], ["observe"]):
        from killcord.shell import run_plain

        try:
            status = run_plain(sys.argv[1:])
        except (KillcordError, OSError) as error:
            from killcord.text import plain_lines

            print(f"killcord: {plain_lines(str(error))}", file=sys.stderr)
            status = EXIT_ERROR
        except KeyboardInterrupt:
            status = 130
        if status is not None:
            os._exit(status)  # Its output is flushed, and tidying the interpreter would take a tenth of its time.
    from killcord import cli

    cli.main()
