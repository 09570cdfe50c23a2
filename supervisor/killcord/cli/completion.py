import os

import click

from killcord.errors import KillcordError

_SHELLS = ("bash", "zsh", "fish")


@click.command()
@click.argument("shell", type=click.Choice(_SHELLS), required=False)
@click.pass_context
def completion(ctx: click.Context, shell: str | None) -> None:
    """Print the tab-completion script for your shell.

    \b
    bash, in ~/.bashrc:                eval "$(killcord completion bash)"
    zsh, in ~/.zshrc after compinit:   eval "$(killcord completion zsh)"
    fish, once:                        killcord completion fish > ~/.config/fish/completions/killcord.fish
    """
    from click.shell_completion import get_completion_class

    if not (script := get_completion_class(shell or os.path.basename(os.environ.get("SHELL", "")))):
        raise KillcordError(f"name your shell: killcord completion {'|'.join(_SHELLS)}")
    click.echo(script(ctx.find_root().command, {}, "killcord", "_KILLCORD_COMPLETE").source())
