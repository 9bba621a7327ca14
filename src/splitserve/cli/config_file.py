"""Reads the YAML of --config. Values stay text, as on a command line, so `revision: 0123` loses no digit."""

from typing import NamedTuple

import yaml

from splitserve.errors import SetupError
from splitserve.text_file import is_garbled, open_text

VERSION = "1"
_LONGEST_FILE = 1 << 20
_NULL = "tag:yaml.org,2002:null"


class Setting(NamedTuple):
    key: str
    """As a flag is spelt, less its leading dashes."""
    value: str | list[str] | None
    """None is YAML's null, which leaves the default."""
    place: str


def read_config(path: str) -> list[Setting]:
    """No error quotes a value, since it may be a key."""
    root = _parse(path, _read(path))
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{_place(path, root)}: expected lines of `flag: value`, such as `port: 8000`.")
    settings = []
    for key, value in root.value:
        place = _place(path, key)
        if not isinstance(key, yaml.ScalarNode):
            raise SetupError(f"{place}: a key should be a flag's name.")
        name = key.value.replace("_", "-").removeprefix("--")
        settings.append(Setting(name, _value(value, f"{place}: {name!r:.80}"), place))
    versions = [setting for setting in settings if setting.key == "version"]
    if len(versions) > 1:
        raise SetupError(f"{versions[1].place}: 'version' is given twice. Remove one.")
    if versions and versions[0].value != VERSION:
        raise SetupError(f"{versions[0].place}: this Splitserve reads only `version: {VERSION}`.")
    return [setting for setting in settings if setting.key != "version"]


def _read(path: str) -> str:
    try:
        with open_text(path) as file:
            text = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        raise SetupError(f"Cannot read --config {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"--config {path} is not text. Save it as UTF-8.") from None
    if not text.strip():  # more likely a failed copy than a wish for the defaults, which have no key
        raise SetupError(f"--config {path} is empty.")
    if len(text) > _LONGEST_FILE:
        raise SetupError(f"--config {path} is longer than the limit of {_LONGEST_FILE:,} characters.")
    for number, line in enumerate(text.split("\n"), 1):
        if is_garbled(line):
            raise SetupError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.")
    return text


def _parse(path: str, text: str) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
        reason = ", ".join(filter(None, (error.context, error.problem)))
        if "alias" in reason or "tag" in reason:  # these quote the value
            reason = "a value begins with * or !"
        if "\xa0" in text:
            reason += " (the file has a no-break space, which YAML does not count as a space)"
        raise SetupError(
            f"{path}, line {lines}: not valid YAML: {reason}. "
            "Write `flag: value`, use spaces and not tabs, and quote a value that has punctuation."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SetupError(f"{path}, line {line}: YAML allows no control character. Remove it.") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply. Write lines of `flag: value`.") from None
    return root


def _value(node: yaml.Node, subject: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        if node.tag == _NULL and not node.value:
            raise SetupError(f"{subject} has no value. Give it one, or remove the line.")
        return None if node.tag == _NULL else str(node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise SetupError(
        f"{subject} holds nested settings. Put each flag at the top, and quote text with braces."
    )


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
