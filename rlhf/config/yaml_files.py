"""YAML 1.2 (`1e-6` is a number, `no` is text), with line numbers, no duplicate keys and no alias bombs."""

import io
import logging
import re
from pathlib import Path

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, SafeRepresenter, ScalarNode, VersionedResolver
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.tag import Tag

from rlhf.config.fields import Json
from rlhf.errors import InputError, brief
from rlhf.text_files import open_text

log = logging.getLogger(__name__)

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32
NO_BREAK_SPACE = "a no-break space (U+00A0), which YAML takes for a letter. Type an ordinary space in its place."

_TOO_LARGE = f"expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Simplify it."
_TAG = "tag:yaml.org,2002:"
_MERGE = _TAG + "merge"
# ruamel.yaml departs from 1.2 in these: it converts dates, `=`, `0b1` and `1__`, and not `.5e3`.
_TEXT = re.compile(r"\d{4}-.*|=|[-+]?0b.*|(?![-+]?\d+(_\d+)*$).*_.*")
_FLOAT = re.compile(r"[-+]?\.\d+[eE]\d+", re.ASCII)


class Located(dict[str, Json]):
    """A mapping that knows the line of each key."""

    lines: dict[str, int]


class _Resolver(VersionedResolver):
    processing_version = (1, 2)  # whatever a %YAML line says

    def resolve(self, kind: type[Node], value: str, implicit: tuple[bool, bool]) -> Tag:
        if kind is ScalarNode and implicit[0] and (_TEXT.fullmatch(value) or _FLOAT.fullmatch(value)):
            return Tag(suffix=_TAG + ("float" if _FLOAT.fullmatch(value) else "str"))
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def located_mapping(self, node: MappingNode) -> Located:
        mapping, seen = Located(), dict[str, int]()
        mapping.lines = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _MERGE):
            built = self.construct_object(value, deep=True)
            if not isinstance(key, ScalarNode):
                raise MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
            if key.value in seen:
                problem = f"duplicate key `{key.value}`, first given on line {seen[key.value]}; keep one"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.tag != _MERGE:
                mapping[key.value], seen[key.value] = built, key.start_mark.line + 1
                continue
            for base in reversed(built if isinstance(built, list) else [built]):
                if not isinstance(base, Located):
                    raise MarkedYAMLError(problem="`<<` takes a mapping", problem_mark=key.start_mark)
                mapping.update(base)
                mapping.lines.update(base.lines)
        mapping.lines |= seen
        return mapping


class _Representer(SafeRepresenter):
    def text(self, text: str) -> ScalarNode:
        return self.represent_scalar(_TAG + "str", text, None if read_number(text) is text else "'")


_Constructor.add_constructor(_TAG + "map", _Constructor.located_mapping)
_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(Located, _Representer.represent_dict)


def parse_yaml(text: str, origin: str) -> Json:
    reader = YAML(typ="safe", pure=True)
    reader.Resolver, reader.Constructor, reader.max_depth = _Resolver, _Constructor, 2 * MAX_DEPTH
    reader.composer.warn_double_anchors = False
    try:
        if (root := reader.compose(text)) is None:
            return None
        _inspect(root, origin)
        return reader.constructor.construct_document(root)
    except MaxDepthExceededError:
        raise InputError(f"{origin}: {_TOO_LARGE}") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        context = f" ({error.context})" if error.context else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if odd := [number for number, content in enumerate(text.split("\n")[:line], 1) if "\xa0" in content]:
            hint += f" Line {odd[-1]} holds {NO_BREAK_SPACE}"
        where = f"{origin}, line {line}" if line else origin
        raise InputError(f"{where}: {error.problem}{context}.{hint}") from None
    except (YAMLError, ValueError, LookupError, AssertionError) as error:
        raise InputError(f"{origin}: not valid YAML ({brief(error)}).") from None


def read_yaml(path: Path) -> dict[str, Json]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: over {MAX_CHARACTERS:,} characters, which is too large for a config.")
    value = parse_yaml(text, str(path))
    if not isinstance(value, dict | None):
        raise InputError(f"{path}: expected `key: value` lines, found a {type(value).__name__}.")
    return value or {}


def read_number(value: Json) -> Json:
    """Parses a string that spells a number. Any other value is returned unchanged."""
    is_word = isinstance(value, str) and re.fullmatch(r" *([-+]?\d|[-+]?\.\w)[-+.\w]* *", value, re.ASCII)
    return number if is_word and isinstance(number := parse_yaml(value, "a number"), int | float) else value


def dump_yaml(value: Json) -> str:
    """The output also parses the same under YAML 1.1, which most other tools follow."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.version, writer.width = _Representer, (1, 1), MAX_CHARACTERS
    writer.default_flow_style = writer.allow_unicode = writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump(value, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---").lstrip()


def _inspect(root: Node, origin: str) -> None:
    """Aliases can expand a few lines to billions of values, so the values are counted before any is built."""
    pending, count, odd_lines = [(root, 0)], 1, set()
    while pending:
        node, depth = pending.pop()
        if count > 2 * MAX_VALUES or depth > MAX_DEPTH:  # keys count too
            raise InputError(f"{origin}: {_TOO_LARGE}")
        if isinstance(node, MappingNode):
            for key, value in node.value:
                merged = value.value if key.tag == _MERGE and value.id == "sequence" else [value]
                pending += [(key, depth), *((item, depth + (key.tag != _MERGE)) for item in merged)]
                count += 1 + len(merged)
        elif not isinstance(node, ScalarNode):
            pending += [(item, depth + 1) for item in node.value]
            count += 2 * len(node.value)
        elif "\xa0" in node.value and not node.style and re.search("(^-?|:)\xa0|\xa0(#|$)", node.value):
            odd_lines.add(node.start_mark.line + 1)
    if odd_lines:
        log.warning("%s, line %d: holds %s", origin, min(odd_lines), NO_BREAK_SPACE)
