"""Reads settings and class names from YAML, JSON, TOML and launch scripts. Nothing is constructed or run."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from fplint.lint.project.neighbours import Mode, Span
from fplint.lint.project.outline import Definition, Outline
from fplint.lint.project.settings import setting

SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".sh", ".bash", ".slurm", ".sbatch")
CLASSES = "<classes>"  # the definition that refers to every class that a config names

_WORTH_PARSING = re.compile(r"(?i)16|half|amp|autocast|precision|\w\.[A-Z]")
_DOTTED_CLASS = re.compile(r"(?:[A-Za-z_]\w*\.)+[A-Z]\w*$")
# `--key value`, `key=value` or a bare `--key`.
_ARGUMENT = re.compile(r"""(?<![\w$./-])(--[\w.-]+|[\w.+]+(?= *=))(?:(?: *= *| +)["']?(\w[\w.-]*))?""")
_MAX_NESTING = 100

_Entry = tuple[tuple[str, ...], str, Span]  # the keys from the top, the value, and where it is


@dataclass
class _Level:
    is_mapping: bool
    key: str = ""
    expects_key: bool = True


def outline_config(name: str, text: str) -> Outline:
    """Returns an empty outline for a file that does not parse."""
    try:
        entries = list(_entries(PurePath(name).suffix.lower(), text)) if _WORTH_PARSING.search(text) else []
    except (ValueError, RecursionError):
        entries = []
    settings = []
    for keys, value, span in entries:
        if keys[-1] == "enabled" and len(keys) > 1:  # as in DeepSpeed, which casts the model
            found = setting(keys[-2], value, span)
            settings.append(found and found._replace(mode=found.mode or Mode.CAST))
        else:
            settings.append(setting(keys[-1], value, span))
    classes = {match[0]: None for _, value, _ in entries if len(value) < 200 and (match := _DOTTED_CLASS.search(value))}
    definitions = {CLASSES: Definition(references=tuple(classes))} if classes else {}
    return Outline(definitions, settings=tuple(filter(None, settings)))


def _entries(suffix: str, text: str) -> Iterator[_Entry]:
    if suffix == ".json":
        json.loads(text)
        return _of_yaml(text.replace("\t", " "))  # which JSON is a subset of, but for tabs
    if suffix == ".toml":
        tomllib.loads(text)
    return _of_yaml(text) if suffix in (".yaml", ".yml") else _of_lines(text)


def _of_lines(text: str) -> Iterator[_Entry]:
    for row, line in enumerate(text.split("\n"), start=1):
        for match in _ARGUMENT.finditer(line.partition("#")[0]):
            if value := match[2] or (
                "true" if match[1].startswith("--") and "$" not in line[match.end() :][:3] else ""
            ):
                yield (match[1],), value, (row, match.start() + 1, row, match.end() + 1)


def _of_yaml(text: str) -> Iterator[_Entry]:
    """Reads the parser's events, so that no tag is constructed and no alias is expanded."""
    import yaml  # slow to import, and most runs read no config

    levels = [_Level(is_mapping=False)]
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
                if is_key:
                    level.key = getattr(event, "value", "")
                elif keys and start and end:
                    value = getattr(event, "tag", None) or getattr(event, "value", "")
                    yield keys, value, (start.line + 1, start.column + 1, end.line + 1, end.column + 1)
                if isinstance(event, yaml.CollectionStartEvent):
                    levels.append(_Level(isinstance(event, yaml.MappingStartEvent)))
                if len(levels) > _MAX_NESTING:
                    raise ValueError("nested too deeply")
    except yaml.YAMLError as error:
        raise ValueError(error) from None
