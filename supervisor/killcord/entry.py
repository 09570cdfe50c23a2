"""Where the `killcord` command starts. What is run for each action is spared the loading of click."""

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
    if len(sys.argv) == 3 and sys.argv[1] == "hook":
        from killcord.hooks import gate

        if hold_s := gate.HOLDS_BY_HAND_S.get(sys.argv[2]):
            sys.exit(gate.main(sys.argv[2], hold_s, os.environ.get("KILLCORD_SOCKET", "")))
    from killcord import cli

    cli.main()
