"""Generate docs/cli.md from the help of the Typer commands: `python docs/generate_cli.py`."""

from collections.abc import Iterator
from pathlib import Path

import typer

from rangeline.services.cli.main import app

PAGE_PATH = Path(__file__).with_name("cli.md")
_PAGE_WIDTH = 100
_HEADER = """\
# CLI reference

Generated from the commands' help by `python docs/generate_cli.py`; do not edit.
"""


def render_page() -> str:
    """Return the Markdown page, with one section for each command and command group."""
    command = typer.main.get_command(app)
    context = typer.Context(
        command, info_name="rangeline", terminal_width=_PAGE_WIDTH, **command.context_settings
    )
    return "\n".join([_HEADER, *_render_sections(context)])


def _render_sections(context: typer.Context) -> Iterator[str]:
    """Yield the section of `context`'s command, then those of its subcommands."""
    yield f"## {context.command_path}\n\n```text\n{context.get_help()}\n```\n"
    for name, subcommand in getattr(context.command, "commands", {}).items():
        yield from _render_sections(typer.Context(subcommand, parent=context, info_name=name))


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
