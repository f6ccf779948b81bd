"""The class of every command: conventional usage notation, and errors that name its flags."""

from typing import TYPE_CHECKING, Any, override

from typer.core import TyperCommand

from rangeline.services.cli.output.flag_names import translate_parameter_names
from rangeline.shared.errors import RangelineError

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter, Parameter


class Command(TyperCommand):
    @override
    def invoke(self, ctx: Context) -> Any:
        """Run the command. In an error, replace parameter names with this command's flags."""
        try:
            return super().invoke(ctx)
        except RangelineError as error:
            flags = {flag for parameter in self.params for flag in parameter.opts}
            error.args = (translate_parameter_names(str(error), flags),)
            raise

    @override
    def collect_usage_pieces(self, ctx: Context) -> list[str]:
        return ["[OPTIONS]", *map(_format_argument, filter(_is_argument, self.params))]

    @override
    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        """List the arguments without Typer's Python types, and the choices as `{a|b}`."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                term, description = record
                if _is_argument(parameter):
                    sections["Arguments"].append((_format_argument(parameter), description))
                else:
                    sections["Options"].append(
                        (term.translate(str.maketrans("<>", "{}")), description)
                    )
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _is_argument(parameter: Parameter) -> bool:
    return parameter.param_type_name == "argument"


def _format_argument(argument: Parameter) -> str:
    """Return `NAME`, in brackets if it is optional and followed by `...` if it is repeatable."""
    name = argument.metavar or argument.opts[0].upper()
    return (name if argument.required else f"[{name}]") + ("..." if argument.nargs != 1 else "")
