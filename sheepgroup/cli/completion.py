"""`sheepgroup completion`"""

import click
from click.shell_completion import shell_complete


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> int:
    """Print the script that makes a shell complete commands.

    For bash, put this in ~/.bashrc: eval "$(sheepgroup completion bash)"
    """
    root = context.find_root().command
    return shell_complete(root, {}, "sheepgroup", "_SHEEPGROUP_COMPLETE", f"{shell}_source")
