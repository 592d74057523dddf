"""Reads settings and class names from YAML, JSON, TOML and launch scripts. Nothing is constructed or run."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from fplint.domain.files import with_line_feeds
from fplint.lint.project.neighbours import FlatSpan, Mode
from fplint.lint.project.outline import Definition, Outline
from fplint.lint.project.settings import Setting, setting

_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch")
SUFFIXES = (".yaml", ".yml", ".json", ".toml", *_SCRIPTS)
CLASSES = "<classes>"  # the definition that refers to every class that a config names

_WORTH_PARSING = re.compile(r"(?i)16|half|amp|autocast|precision|\w\.[A-Z]")
_DOTTED_CLASS = re.compile(r"(?:[A-Za-z_]\w*\.)+[A-Z]\w*$")
# `--key value`, `key=value` or a bare `--key`.
_ARGUMENT = re.compile(r"""(?<![\w$./+-])(--[\w.-]++|[\w.+]++(?= *=))(?:(?: *= *| +)["']?(\w[\w.-]*))?""")
_NOT_RUN = re.compile(r"#|\b(?:echo|printf)\s")  # comments and messages
_PROGRAM = re.compile(r"(?<![\w-])[\w-]+\.py\b")
_NOT_OF_MODELS = re.compile(r"(?i)data(set|loader)?s?|export|onnx|quantization(_config)?|(kv_)?cache")
_MAX_NESTING = 100
_MAX_VALUE = 200  # characters
_MAX_PROGRAMS = 4  # in one command

_Item = tuple[tuple[str, ...], str, FlatSpan]  # the keys from the top, the value, and where it is


@dataclass
class _Level:
    is_mapping: bool
    key: str = ""
    expects_key: bool = True


def outline_config(name: str, text: str) -> Outline:
    """Returns an empty outline for a file that does not parse."""
    text = with_line_feeds(text)
    try:
        entries = list(_entries(PurePath(name).suffix.lower(), text)) if _WORTH_PARSING.search(text) else []
    except (ValueError, RecursionError):
        entries = []
    settings = [each for entry in entries if (each := _setting(*entry))]
    if settings and name.lower().endswith(_SCRIPTS):
        programs = list(_programs_by_row(text))
        settings = [each._replace(programs=programs[each.span[0] - 1]) for each in settings]
    classes = {
        match[0]: None for _, value, _ in entries if len(value) <= _MAX_VALUE and (match := _DOTTED_CLASS.search(value))
    }
    definitions = {CLASSES: Definition(references=tuple(classes))} if classes else {}
    return Outline(definitions, settings=tuple(settings))


def _setting(keys: tuple[str, ...], value: str, span: FlatSpan) -> Setting | None:
    if len(value) > _MAX_VALUE or (len(keys) > 1 and _NOT_OF_MODELS.fullmatch(keys[-2])):
        return None
    if len(keys) > 1 and keys[-1] == "enabled":  # as in DeepSpeed, which casts the model
        found = setting(keys[-2], value, span)
        return found and found._replace(mode=found.mode or Mode.CAST)
    return setting(keys[-1], value, span)


def _programs_by_row(script: str) -> Iterator[tuple[str, ...]]:
    for command in re.split(r"(?<!\\)\n", script):
        yield from [tuple(_PROGRAM.findall(command)[:_MAX_PROGRAMS])] * (command.count("\n") + 1)


def _entries(suffix: str, text: str) -> Iterator[_Item]:
    if suffix == ".json":
        json.loads(text)
        return _of_yaml(text.replace("\t", " "))  # JSON without tabs is YAML, whose parser gives positions
    if suffix == ".toml":
        tomllib.loads(text)
    return _of_yaml(text) if suffix in (".yaml", ".yml") else _of_lines(text)


def _of_lines(text: str) -> Iterator[_Item]:
    for row, line in enumerate(text.split("\n"), start=1):
        for match in _ARGUMENT.finditer(_NOT_RUN.split(line, 1)[0]):
            is_flag = match[1].startswith("--") and "$" not in line[match.end() :][:3]  # unlike `--key $VALUE`
            if match[2] or is_flag:
                yield (match[1],), match[2] or "true", (row, match.start() + 1, row, match.end() + 1)


def _of_yaml(text: str) -> Iterator[_Item]:
    """Reads the parser's events, so that no tag is constructed and only an alias of a scalar is expanded."""
    import yaml  # slow to import, and most runs read no config

    levels = [_Level(is_mapping=False)]
    anchors: dict[str | None, str] = {}
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            level = levels[-1]
            if isinstance(event, yaml.CollectionEndEvent):
                levels.pop()
            elif isinstance(event, yaml.NodeEvent):
                is_key = level.is_mapping and level.expects_key
                level.expects_key = not is_key
                keys = tuple(each.key for each in levels if each.is_mapping)
                start, end = event.start_mark, event.end_mark
                if isinstance(event, yaml.AliasEvent):
                    value = anchors.get(event.anchor, "")
                else:  # a tag may name a class or a dtype, as in `!new:models.Net`
                    value = getattr(event, "value", "") or (getattr(event, "tag", None) or "").rpartition(":")[2]
                    anchors[event.anchor] = value
                if is_key:
                    level.key = getattr(event, "value", "")
                elif keys and start and end:
                    yield keys, value, (start.line + 1, start.column + 1, end.line + 1, end.column + 1)
                if isinstance(event, yaml.CollectionStartEvent):
                    levels.append(_Level(isinstance(event, yaml.MappingStartEvent)))
                if len(levels) > _MAX_NESTING:
                    raise ValueError("nested too deeply")
    except yaml.YAMLError as error:
        raise ValueError(error) from None
