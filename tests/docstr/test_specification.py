"""Every public name is specified, dated, shown at work, and listed in the reference."""

import inspect
import pkgutil
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import globaltensor
from globaltensor._docstrings import attachments

ROOT = Path(__file__).parents[2]
DOCSTR = Path(globaltensor.__file__).parent / "docstr"
DIRECTIVE = re.compile(
    r"^ *\.\. (?P<kind>auto\w+|\w*module):: *(?P<name>[\w.]+).*\n(?P<options>(?: +:.*\n)*)",
    re.MULTILINE,
)


def public_members(owner):
    if inspect.ismodule(owner):
        defined = (
            name
            for name, value in vars(owner).items()
            if getattr(value, "__module__", None) == owner.__name__
        )
        names = vars(owner).get("__all__", defined)
    else:
        names = set(vars(owner) if inspect.isclass(owner) else ())
        # A field's default is described with its class.
        names -= {field.name for field in fields(owner)} if is_dataclass(owner) else set()
    return {name: getattr(owner, name) for name in names if not name.startswith("_")}


def public_names(path, target):
    yield path, target
    for name, member in public_members(target).items():
        yield from public_names(f"{path}.{name}", member)


def in_the_reference():
    """Yield the objects that the pages of the reference describe."""
    for page in (ROOT / "docs" / "reference").glob("*.rst"):
        module = "globaltensor"
        for kind, name, options in DIRECTIVE.findall(page.read_text(encoding="utf-8")):
            if kind.endswith("module"):
                module = name
            if kind == "currentmodule":
                continue
            is_whole_path = name.partition(".")[0] == "globaltensor"
            target = pkgutil.resolve_name(name if is_whole_path else f"{module}:{name}")
            yield target
            if listed := re.search(":members:(.*)", options):
                names = re.findall(r"\w+", listed[1]) or public_members(target)
                yield from (getattr(target, name) for name in names)


def summary(text):
    return text.strip().partition("\n")[0]


def versions_added(target):
    text = attachments[id(target)].text if id(target) in attachments else ""
    return re.findall(r"^    \.\. versionadded:: (.*)", text, re.MULTILINE)


PUBLIC = dict(public_names("globaltensor", globaltensor))
SPECIFIED = [each for each in attachments.values() if Path(each.path).parent == DOCSTR]
RELEASES = "0.1.0", "0.2.0"
# What public_names yields for that release.
FIRST_NAMES = set((ROOT / "tests" / "data" / "names-0.1.0.txt").read_text(encoding="utf-8").split())


def test_the_search_reaches_every_kind_of_name():
    kinds = [
        "Tensor.sbp",
        "nn.Module.to_global",
        "placement.all",
        "reference.cast",
        "sbp.broadcast",
    ]
    assert {f"globaltensor.{name}" for name in kinds} <= PUBLIC.keys()


def test_every_public_name_has_attached_text_with_an_example():
    shown = {id(each.target) for each in SPECIFIED if re.search(r"^ *>>> \w", each.text, re.M)}
    assert [path for path, target in PUBLIC.items() if id(target) not in shown] == []


def test_every_public_name_has_a_place_in_the_reference():
    listed = {id(target) for target in in_the_reference()}
    assert [path for path, target in PUBLIC.items() if id(target) not in listed] == []


def test_every_public_name_states_the_release_that_brought_it():
    allowed = [[release] for release in RELEASES]
    assert [path for path, target in PUBLIC.items() if versions_added(target) not in allowed] == []


def test_the_names_marked_as_of_the_first_release_are_those_that_it_had():
    marked = {path for path, target in PUBLIC.items() if versions_added(target) == ["0.1.0"]}
    assert marked == FIRST_NAMES


def test_no_name_of_the_first_release_has_gone():
    assert FIRST_NAMES - PUBLIC.keys() == set()


def test_each_definition_keeps_the_summary_of_its_attached_text():
    # A constant such as sbp.broadcast has no definition that could hold a docstring.
    kinds = inspect.ismodule, inspect.isclass, inspect.isroutine, inspect.isdatadescriptor
    defined = [each for each in SPECIFIED if any(is_kind(each.target) for is_kind in kinds)]
    in_code = {f"{each.path}:{each.line}": summary(each.replaced or "") for each in defined}
    assert in_code == {f"{each.path}:{each.line}": summary(each.text) for each in defined}


@pytest.mark.parametrize("files", ["*.md", "docs/**/*.rst", "docs/**/*.py", "src/**/*.py"])
def test_no_example_is_skipped(files):
    texts = {path: path.read_text(encoding="utf-8") for path in ROOT.glob(files)}
    assert texts
    assert [path for path, text in texts.items() if re.search(r"doctest:.*\+SKIP", text)] == []
