"""A YAML file as plain data, with the line on which each of its entries stands."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from mstar.errors import ConfigError

MAX_BYTES, MAX_ENTRIES, MAX_DEPTH = 256 << 10, 20_000, 32
_LINE_END = re.compile(r"\r\n?|\n")
_REST_IS_BLANK = re.compile(r"[ \t]*[#\r\n\0]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass
class Source:
    """Where a config came from. `lines` has entries such as "node_groups[0].ranks"."""

    name: str
    lines: dict[str, int] = field(default_factory=dict)

    def locate(self, error: ConfigError) -> ConfigError | None:
        """The error after its file and line, or None if it is about no entry of the file."""
        path = error.path
        while path and path not in self.lines:
            path = path[: max(path.rfind("."), path.rfind("["), 0)]
        return ConfigError(f"{self.name}: line {self.lines[path]}: {error}") if path else None


def read_yaml(content: bytes, name: str) -> tuple[Any, Source]:
    """Raises `ConfigError` with the line and the cause."""
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{name}: a config may have {MAX_BYTES >> 10} KiB; is this one?")
    source = Source(name)
    try:
        text = content.decode(json.detect_encoding(content))
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None, source
        _index(root, source.lines)
        return loader.construct_document(root), source
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = "this is not UTF-8; save the file in that encoding"
    except yaml.reader.ReaderError as error:
        line = len(_LINE_END.findall(text, 0, error.position)) + 1
        cause = f"remove the control character {text[error.position]!r}"
    except yaml.MarkedYAMLError as error:
        line, cause = _explain(error, _LINE_END.split(text))
    raise ConfigError(f"{name}: line {line}: {cause}")


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    assert error.problem_mark
    last = error.problem_mark.line
    first = error.context_mark.line if error.context_mark else last
    # The parser notices this only at a later line, and blames that.
    for number, line in enumerate(lines[: last + 1]):
        if re.match(r"[ \w-]*[:-]\xa0| *\xa0", line):
            return number + 1, "this has a no-break space; type a plain one"
    cause = ", ".join(filter(None, (error.context, error.problem)))
    return last + 1, cause if first == last else f"{cause} (it begins on line {first + 1})"


def _fault(mark: Any, cause: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark)


def _index(root: yaml.Node, lines: dict[str, int]) -> None:
    """Aliases are followed, so that what they expand to counts toward the limits."""
    entries = 0

    def visit(node: yaml.Node, place: str, depth: int) -> None:
        nonlocal entries
        if (entries := entries + 1) > MAX_ENTRIES or depth > MAX_DEPTH:
            limits = f"{MAX_ENTRIES:,} entries, {MAX_DEPTH} levels deep"
            raise _fault(node.start_mark, f"a config may have {limits}")
        if isinstance(node, yaml.SequenceNode):
            for number, item in enumerate(node.value):
                lines[f"{place}[{number}]"] = item.start_mark.line + 1
                visit(item, f"{place}[{number}]", depth + 1)
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _fault(key.start_mark, "a key must be a name or a number")
                # PyYAML would keep the last of the two, and so ignore a setting silently.
                name = str(int(key.value)) if re.fullmatch(r"[0-9]{1,9}", key.value) else key.value
                if name in seen:
                    cause = f"{name!r} is set twice, first on line {seen[name]}"
                    raise _fault(key.start_mark, cause)
                inner = f"{place}.{name:.80}".lstrip(".")
                seen[name] = lines[inner] = key.start_mark.line + 1
                visit(value, inner, depth + 1)

    visit(root, "", 0)


class _Loader(yaml.SafeLoader):
    """Departs from YAML 1.1 where that would surprise whoever wrote the file."""

    def scan_to_next_token(self) -> None:
        """PyYAML takes no tab at all, though only one that indents is ambiguous."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            indents = not self.buffer[self.pointer - self.column : self.pointer].strip(" \t-")
            if indents and not (self.flow_level or _REST_IS_BLANK.match(self.buffer, self.pointer)):
                raise _fault(self.get_mark(), "this line is indented with a tab; use spaces")
            while self.peek() in " \t":
                self.forward()
            super().scan_to_next_token()

    def fetch_more_tokens(self) -> None:
        """The composer recurses, and the scanner's time grows with the square of the depth."""
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise _fault(self.get_mark(), f"a config may be {MAX_DEPTH} levels deep")
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:
            raise _fault(self.get_mark(), str(error)) from None

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, kind)
        if kind != ("map" if isinstance(node, yaml.MappingNode) else "seq"):
            raise _fault(node.start_mark, f"remove the tag {kind!r:.40}")
        return super().construct_object(node, deep)

    def _scalar(self, node: yaml.ScalarNode, kind: str) -> Any:
        text = node.value
        if _SURROGATE.search(text):
            raise _fault(node.start_mark, "this holds half of a character; write it unescaped")
        # Dates, times of day and a lone = are text here, and leading zeros do not mean octal.
        if kind in ("str", "timestamp", "value") or ":" in text:
            return text
        try:
            if kind not in ("int", "float", "bool", "null"):
                raise ValueError
            is_decimal = kind == "int" and text.lstrip("+-").replace("_", "").isdecimal()
            value = int(text.replace("_", "")) if is_decimal else super().construct_object(node)
        except (ValueError, LookupError):
            raise _fault(node.start_mark, f"{text!r:.40} cannot be read as {kind:.40}") from None
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise _fault(node.start_mark, f"{text:.40} is too large a number")
        return value
