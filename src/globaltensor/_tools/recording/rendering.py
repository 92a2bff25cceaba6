"""A graph as a table, and in Graphviz's DOT language."""

from collections.abc import Mapping, Sequence
from typing import Any

from globaltensor._tools.escaping import printable
from globaltensor._tools.tables import Table
from globaltensor._trace.nodes import (
    Op,
    Transfer,
    Value,
    change_text,
    sbp_text,
    type_text,
)


def ends(step: Op | Transfer) -> tuple[Sequence[Value], Sequence[Value]]:
    """Return the tensors that go into a step, and those that come out."""
    if isinstance(step, Op):
        return step._operands, step.outputs
    return [step.source], [step.target]


def table(steps: Sequence[Op | Transfer], bytes_by_role: Mapping[str, int]) -> Table:
    rows = []
    for step in steps:
        shapes = ", ".join(str(list(value.shape)) for value in ends(step)[1])
        if isinstance(step, Op):
            cells = [_title(step), step.signature, shapes, "", ""]
        else:
            cells = [_title(step), change_text(step), shapes, step.role, f"{step.bytes:,}"]
        rows.append([step.phase, step.module, *cells])
    heads = ["phase", "module", "step", "layouts", "result", "role", "bytes"]
    shares = ", ".join(f"{role} {count:,}" for role, count in bytes_by_role.items() if count)
    total = f"sent {sum(bytes_by_role.values()):,} bytes: {shares}" if shares else "sent nothing"
    return Table(heads, rows, numeric=["bytes"], below=total)


def logical_table(ops: Sequence[Op]) -> Table:
    labels: dict[int, str] = {}
    unnamed = 0

    def listed(values: Sequence[Value], are_new: bool = False) -> str:
        nonlocal unnamed
        for value in values:
            if value._number not in labels and value.name and not are_new:
                labels[value._number] = value.name
            elif value._number not in labels:
                labels[value._number], unnamed = f"%{unnamed}", unnamed + 1
        return ", ".join(f"{labels[value._number]}{list(value.shape)}" for value in values)

    rows = [
        [
            *(op.phase, op.module, op.name),
            *(listed(op.inputs), listed(op.weights), listed(op.outputs, are_new=True)),
        ]
        for op in ops
    ]
    heads = ["phase", "module", "operator", "inputs", "weights", "outputs"]
    return Table(heads, rows, below="" if rows else "no operators")


def dot(steps: Sequence[Op | Transfer]) -> str:
    lines = ["digraph {", '  node [shape=box, fontname="sans-serif"]']
    lines += ['  edge [fontname="sans-serif", fontsize=10]']
    # By a tensor's number, the node that wrote it last, and those that have converted it since.
    givers: dict[int, dict[Any, str]] = {}
    for at, step in enumerate(steps):
        node, (used, made) = f"step{at}", ends(step)
        shape = "box" if isinstance(step, Op) else "hexagon"
        detail = step.signature if isinstance(step, Op) else f"{step.bytes:,} bytes"
        style = "solid" if step.phase == "forward" else "dashed"
        label = _quoted(step.module, _title(step), detail)
        lines.append(f"  {node} [label={label}, shape={shape}, style={style}]")
        for value in used:
            if value._number not in givers:
                givers[value._number] = {None: (source := f"tensor{len(givers)}")}
                name = value.name or ("weight" if value._is_weight else "input")
                lines.append(f"  {source} [label={_quoted(name)}, shape=ellipse]")
            known = givers[value._number]
            giver = known.get((value.placement, value.sbp), known[None])
            label = _quoted(f"{type_text(value)} {sbp_text(value)}".rstrip())
            lines.append(f"  {giver} -> {node} [label={label}]")
        for value in made:
            if isinstance(step, Op):
                givers[value._number] = {None: node}
            givers[value._number][value.placement, value.sbp] = node
    return "\n".join([*lines, "}", ""])


def _title(step: Op | Transfer) -> str:
    if isinstance(step, Transfer):
        return f"{step.kind} for {step.cause}"
    return f"{step.name} (fallback)" if step.fallback else step.name


def _quoted(*lines: str) -> str:
    # Graphviz reads backslash sequences and HTML entities even inside quotes.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'
