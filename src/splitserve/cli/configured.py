"""A command that takes defaults from --config, and vLLM's several values after one flag."""

import difflib
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from splitserve.cli.config_file import Setting, read_config
from splitserve.cli.flags import FlagError
from splitserve.cli.list_flags import LIST_FLAGS, ListFlags
from splitserve.errors import SetupError

ConfigFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="A YAML file of flags. The command line wins.")
]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ConfiguredCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = ListFlags(args, [param.opts[0] for param in self.params if param.multiple])
        given, _, _ = self.make_parser(ctx).parse_args(lists.spread())
        if isinstance(path := given.get("config"), str) and not given.get("help"):
            self._take_defaults(ctx, read_config(path))
        takes_model = any(param.param_type_name == "argument" for param in self.params)
        if takes_model and not isinstance(given.get("model"), str) and not given.get("help"):
            spread = lists.spread_around_model(has_other="model" in (ctx.default_map or {}))
        else:
            spread = lists.spread()
        try:
            return super().parse_args(ctx, spread)
        except typer.BadParameter as error:
            if error.param and (setting := _setting_behind(ctx, error.param.name)):
                raise SetupError(f"{setting.place}: {setting.key}: {error.message}") from None
            raise

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except FlagError as error:
            if setting := _setting_behind(ctx, error.field):
                raise SetupError(f"{setting.place}: {str(error).removeprefix('--')}") from None
            raise

    def _take_defaults(self, ctx: Any, settings: list[Setting]) -> None:
        params = _params_by_key(self)
        taken: dict[str, Setting] = {}
        defaults = {}
        for setting in settings:
            if (param := params.get(setting.key)) is None:
                raise SetupError(f"{setting.place}: {_unknown(ctx, setting.key, list(params))}")
            if earlier := taken.get(param.name):
                line = earlier.place.rpartition(", ")[2]
                raise SetupError(f"{setting.place}: {setting.key!r} is also set on {line}. Remove one.")
            taken[param.name] = setting
            if setting.value is not None:
                defaults[param.name] = _default(param, setting)
        ctx.default_map, ctx.meta[__name__] = defaults, taken


def _params_by_key(command: Any) -> dict[str, Any]:
    return {
        spelling.removeprefix("--"): param
        for param in command.params
        if param.name != "config"
        for spelling in (*param.opts, *param.secondary_opts)
        if spelling.startswith("--") or param.param_type_name == "argument"
    }


def _default(param: Any, setting: Setting) -> Any:
    value = setting.value
    if param.multiple:
        if value == [] and (noun := LIST_FLAGS.get(param.opts[0])) in ("key", "name"):
            problem = f"{setting.key!r} lists no {noun}"
            raise SetupError(f"{setting.place}: {problem}. Add one, or remove the line.")
        # Typer would take an empty list for no value, so it goes in JSON's spelling.
        return [value] if isinstance(value, str) else value or ["[]"]
    if not isinstance(value, str):
        raise SetupError(f"{setting.place}: {setting.key!r} takes one value, not a list.")
    if not getattr(param, "is_flag", False):
        return value
    if (truth := _BOOLEANS.get(value.lower())) is None:
        raise SetupError(f"{setting.place}: {setting.key!r} should be true or false.")
    return truth != (f"--{setting.key}" in param.secondary_opts)


def _unknown(ctx: Any, key: str, known: list[str]) -> str:
    problem = f"{key!r:.80} is not a flag of `{ctx.info_name}`."
    for name, command in ctx.parent.command.commands.items():
        if isinstance(command, ConfiguredCommand) and key in _params_by_key(command):
            return f"{problem} It belongs to `{name}`: remove it here."
    if close := difflib.get_close_matches(key.lower(), known, 1, 0.7):
        return f"{problem} Did you mean {close[0]!r}?"
    return f"{problem} `splitserve {ctx.info_name} --help` lists them."


def _setting_behind(ctx: Any, name: str | None) -> Setting | None:
    source = ctx.get_parameter_source(name)
    from_file = source is not None and source.name == "DEFAULT_MAP"
    return ctx.meta[__name__][name] if from_file else None
