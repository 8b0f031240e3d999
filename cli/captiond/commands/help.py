"""Plain-text top-level help: importing Typer's Rich formatter would double `--help`'s run time."""

from collections import defaultdict
from typing import Any

from typer.core import TyperGroup


class PlainHelpGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        self.format_options(ctx, formatter)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for name, command in self.commands.items():
            title = getattr(command, "rich_help_panel", None) or "Commands"
            sections[title].append((name, (command.help or "").partition("\n")[0]))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
