"""Writes a notebook and a script beside each page that has exercises, and links to them.

Both have the page's text, examples and pictures. In place of each answer they have a blank for the
student's own, followed by the page's check.
"""

import ast
import doctest
import re
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

import nbformat
from docutils import nodes
from markdownify import markdownify
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from globaltensor._live.notation import read_marker

_GRADE = '''\
def grade(number, check, *answers):
    """Say whether your answers pass the check of an exercise."""
    try:
        if any(answer is ... for answer in answers):
            raise NotImplementedError
        verdict = "is right." if check() else "is not right yet."
    except NotImplementedError:
        verdict = "has no answer yet."
    except Exception as error:
        verdict = f"is not right yet. Its check raised {type(error).__name__}: {error}"
    print("Exercise", number, verdict)'''
_PRINTING = '''\
def echo(value):
    """Print a value as a prompt would."""
    if value is not None:
        print(repr(value))


def display(*pictures):
    """Every rank has the same pictures, so only one prints them."""
    if flow.env.get_rank() == 0:
        print(*pictures, sep="\\n")'''
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


class Cell(NamedTuple):
    kind: str  # "text", "code" or "answer"
    source: str
    # For code, a last expression whose value the page shows. For an answer, its heading.
    shown: str = ""


def _write_downloads(app, page, name):
    if app.builder.format != "html" or not any(
        _is_exercise(x) for x in page.findall(nodes.Element)
    ):
        return
    first, *others = (_ranks_in(block) for block in page.findall(nodes.doctest_block))
    if any(others):
        raise ValueError(f"{name} has exercises, so only its first example may set the ranks.")
    cells, ranks, path = list(_cells(app, page)), first or 2, Path(app.outdir, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(_notebook(cells, ranks), path.with_suffix(".ipynb"))
    path.with_suffix(".py").write_text(_script(cells, ranks, path.name), encoding="utf-8")
    links = (
        f'<p class="downloads">Download this lesson as a <a download href="{path.name}.ipynb">'
        f'notebook</a> or as a <a download href="{path.name}.py">script</a>.</p>'
    )
    page.next_node(nodes.section).insert(1, nodes.raw("", links, format="html"))


def _is_exercise(node):
    return "exercise" in node.attributes


def _ranks_in(block):
    return read_marker(block.astext().partition("\n")[0].removeprefix(">>> "))


def _cells(app, node, depth=0):
    if isinstance(node, nodes.doctest_block):
        yield from _code_cells(node)
    elif isinstance(node, nodes.raw):
        if pictures := [_picture(x) for x in node.get("expressions", ()) if x[0] not in "'\""]:
            yield Cell("code", f"display({', '.join(pictures)})")
    elif isinstance(node, nodes.title):
        yield Cell("text", f"{'#' * depth} {node.astext()}")
    elif _is_exercise(node):
        yield from _exercise_cells(app, node)
    elif isinstance(node, nodes.document | nodes.section | nodes.container):
        for child in node:
            yield from _cells(app, child, depth + isinstance(node, nodes.section))
    elif not isinstance(node, nodes.Invisible):
        html = app.builder.render_partial(node.deepcopy())["fragment"]
        # The links of a page lead nowhere in a file that has left the site.
        yield Cell("text", markdownify(html, strip=["a"], wrap=True, wrap_width=96).strip())


def _code_cells(block):
    """End a cell wherever the page shows output. An error that it shows must not stop a run."""
    code = ""
    for example in _examples(block):
        source = example.source
        if example.exc_msg:
            handler = 'except Exception as error:\n    print(f"{type(error).__name__}: {error}")\n'
            source = f"try:\n{indent(source, '    ')}{handler}"
        is_echoed = isinstance(ast.parse(source).body[-1], ast.Expr)
        if example.want and is_echoed and not source.startswith("print("):
            yield Cell("code", code, source.rstrip())
            code = ""
        else:
            code += source
    if code:
        yield Cell("code", code.rstrip())


def _examples(node):
    blocks = node.findall(nodes.doctest_block)
    return [x for block in blocks for x in doctest.DocTestParser().get_examples(block.astext())]


def _picture(expression):
    is_picture = re.search(r"\b(show|timeline)\(", expression)
    return expression if is_picture else f"flow.show({expression}, name={expression!r})"


def _exercise_cells(app, exercise):
    number, (question, answer, _) = exercise["exercise"], exercise.children
    given, solution, steps = ([x.source for x in _examples(each)] for each in exercise.children)
    used, own = _names("".join(steps), ast.Load), _names("".join(steps), ast.Store)
    asked = {name: code for name, code in _definitions(solution).items() if name in used - own}
    blanks = [_definitions(given).get(name) or _blank(name, code) for name, code in asked.items()]
    body = indent("".join([*steps[:-1], f"return {steps[-1]}"]), "    ")
    explanation = [
        each.source if each.kind == "text" else f"```python\n{each.source}{each.shown}\n```"
        for each in _cells(app, answer)
    ]
    yield from _cells(app, question)
    yield Cell("code", f"# Your answer to exercise {number}:\n{''.join(blanks)}".rstrip())
    yield Cell("code", f"def check():\n{body}\ngrade({', '.join([str(number), 'check', *asked])})")
    yield Cell("answer", "\n\n".join(explanation), f"Answer to exercise {number}")


def _names(source, use):
    names = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, use)}


def _definitions(sources):
    """Return the statement that defines each function, class or variable."""
    found = {}
    for source in sources:
        match ast.parse(source).body:
            case [ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)])]:
                found[name] = source
    return found


def _blank(name, definition):
    if definition.startswith("def "):
        return f"{definition.splitlines()[0]}\n    raise NotImplementedError\n"
    return f"{name} = ...\n"


def _notebook(cells, ranks):
    made = [new_code_cell(f"%load_ext globaltensor\n%ranks {ranks}"), new_code_cell(_GRADE)]
    for kind, source, shown in cells:
        if kind == "answer":
            source = f"<details><summary>{shown}</summary>\n\n{source}\n\n</details>"
        if kind == "code":
            made.append(new_code_cell(source + shown))
        elif made[-1].cell_type == "markdown":
            made[-1].source += f"\n\n{source}"
        else:
            made.append(new_markdown_cell(source))
    for at, cell in enumerate(made):
        cell.id = f"cell-{at}"  # not random, so that two builds give the same file
    return new_notebook(cells=made, metadata={"kernelspec": _KERNEL})


def _script(cells, ranks, name):
    parts = [f'"""Run this with: globaltensor run -n {ranks} {name}.py"""', _GRADE, _PRINTING]
    answers = []
    for kind, source, shown in cells:
        if kind == "answer":
            answers.append(_commented(f"## {shown}\n\n{source}"))
        elif kind == "text":
            parts.append(_commented(source))
        else:
            parts.append(source + (f"echo({ast.unparse(ast.parse(shown))})" if shown else ""))
    return "\n\n".join([*parts, *answers]) + "\n"


def _commented(text):
    return "\n".join(f"# {line}".rstrip() for line in text.splitlines())


def setup(app):
    app.connect("doctree-resolved", _write_downloads)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
