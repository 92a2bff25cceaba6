"""The scripts of docs/examples work on both backends, and the notebook shows what it computes."""

import contextlib
import copy
import csv
import io
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import nbclient
import nbformat
import pytest
from backends import processes, results
from documents import JUPYTER_FOLDERS

import globaltensor as flow
from globaltensor.__main__ import main

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
RANKS = 4
# These compare their own results with plain torch, and their bytes with a formula.
SCHEMES = ["experts.py", "one_f_one_b.py", "ring_attention.py", "sequence_parallel.py"]
COMMANDS = {
    **{script: [] for script in SCHEMES},
    "pipeline.py": ["--steps", "20"],
    "sharded.py": ["--steps", "20"],
    "spirals.py": ["--steps", "20", "--checkpoint", "{folder}/spirals.pt"],
    "transformer.py": ["--steps", "5", "--csv", "{folder}/losses.csv"],
}


def on_simulated_ranks(script, arguments, ranks=RANKS):
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        assert main(["run", "-n", str(ranks), str(EXAMPLES / script), *arguments]) == 0
    return output.getvalue().replace("[rank 0] ", "")


def as_one_process_of_a_job(commands):
    outputs = {}
    for script, arguments in commands.items():
        sys.argv = [script, *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        outputs[script] = output.getvalue()
    return outputs


def losses_by_step(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)}


@pytest.fixture(scope="module", params=["simulated", "processes"])
def job(request, tmp_path_factory):
    """Run every script once. Return what each printed, and the folder with their files."""
    folder = tmp_path_factory.mktemp(request.param)
    commands = {
        script: [argument.format(folder=folder) for argument in arguments]
        for script, arguments in COMMANDS.items()
    }
    if request.param == "simulated":
        return {script: on_simulated_ranks(script, commands[script]) for script in commands}, folder
    first, *others = results(processes(partial(as_one_process_of_a_job, commands), RANKS))
    assert not any(text for outputs in others for text in outputs.values())
    return first, folder


@pytest.fixture(scope="module")
def spirals_on_one_rank():
    return losses_by_step(on_simulated_ranks("spirals.py", ["--steps", "30"], ranks=1))


def test_every_script_is_run_here_and_shown_on_the_site():
    shown = re.findall(r"literalinclude:: (\S+)", (EXAMPLES / "index.rst").read_text())
    scripts = {path.name for path in EXAMPLES.glob("*.py")}
    assert scripts - {"finetune.py"} == {*COMMANDS, "compare_plans.py"} == set(shown)


def test_plans_are_compared_fastest_first(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compare_plans.py", "--layers", "1"])
    runpy.run_path(str(EXAMPLES / "compare_plans.py"), run_name="__main__")
    rows = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[1:5]]
    assert rows[0][0] == "ZeRO-3 x tensor parallel, 8 ways"
    assert {(row[1], row[-1]) for row in rows} == {("64", "yes")}


# One test for each backend, as parallel test workers would each run the scripts again.
def test_the_scripts_do_what_they_say(job, spirals_on_one_rank):
    outputs, folder = job
    for script in "pipeline.py", "sharded.py", "spirals.py":
        first, *_, last = losses_by_step(outputs[script]).values()
        assert last < first / 3, script
    assert_one_stage_on_each_rank(outputs["pipeline.py"])
    assert_weights_are_stored_once(outputs["sharded.py"])
    assert_resumes(outputs["spirals.py"], folder / "spirals.pt", spirals_on_one_rank)
    assert_one_loss_curve(folder / "losses.csv")
    assert_layouts_differ(outputs["transformer.py"])
    assert_no_activation_is_all_reduced(outputs["sequence_parallel.py"])
    assert_blocks_go_round_and_back(outputs["ring_attention.py"])
    assert_experts_are_loaded_unevenly(outputs["experts.py"])
    assert_stages_alternate(outputs["one_f_one_b.py"])


def assert_one_stage_on_each_rank(output):
    stages = re.findall(r"layers\.(\d)\.weight .*ranks=\[(\d)\]", output)
    assert stages == [(str(rank), str(rank)) for rank in range(RANKS)]


def assert_weights_are_stored_once(output):
    whole = 4 * (32 * 8 + 8 + 8 * 32 + 32)
    gathered = (RANKS - 1) * whole
    assert str([whole // RANKS] * RANKS) in output
    weights = gathered + (RANKS - 1) * 4 * 8 * 32  # backward needs only the second matrix again
    assert str({"input": 0, "weight": weights, "input_grad": 0, "weight_grad": gathered}) in output


def assert_resumes(output, checkpoint, unbroken):
    rest = on_simulated_ranks("spirals.py", ["--steps", "30", "--checkpoint", str(checkpoint)], 3)
    assert list(losses_by_step(rest)) == [30]
    assert losses_by_step(output + rest) == pytest.approx(unbroken, abs=1e-3)


def assert_one_loss_curve(table):
    rows = list(csv.DictReader(table.read_text().splitlines()))
    plain = [float(row["plain"]) for row in rows]
    assert plain[-1] < 0.75 * plain[0]
    for layout in "data", "tensor", "pipeline", "2-D":
        assert [float(row[layout]) for row in rows] == pytest.approx(plain, abs=1e-4), layout


def assert_layouts_differ(output):
    rows = [line.replace(",", "").split() for line in output.splitlines()[2:]]
    sent, held = ({row[0]: int(row[column]) for row in rows} for column in (-2, -1))
    assert held["tensor"] < held["2-D"] < held["data"]
    assert held["pipeline"] < held["data"] / 2
    assert 0 < sent["pipeline"] < min(sent["data"], sent["tensor"], sent["2-D"])


def bytes_sent(output):
    return [int(count) for count in re.findall(r"sent (\d+) bytes", output)]


def assert_no_activation_is_all_reduced(output):
    two_all_reduces, small_weights = 4 * (RANKS - 1) * 4 * 20 * 8, 2 * (RANKS - 1) * 4 * 3 * 8
    assert bytes_sent(output) == [two_all_reduces, two_all_reduces + small_weights]
    assert re.findall(r"(\w+) +(\S+) +input", output) == [
        (phase, kind)
        for phase in ("forward", "backward")
        for kind in ("all-gather", "reduce-scatter")
    ]


def assert_blocks_go_round_and_back(output):
    assert bytes_sent(output) == [4 * (RANKS - 1) * 4 * 2 * 6 * RANKS * 8]
    holders_of_first_block = re.findall(r"-> \[(\d)", output)
    assert "".join(holders_of_first_block) == "112233" + "221100"


def assert_experts_are_loaded_unevenly(output):
    *busy, idle = map(int, re.findall(r"\d+", output.splitlines()[0]))
    assert (sum(busy), idle) == (20, 0)
    assert 0 < min(busy) < max(busy) - 1
    moved = int(re.search(r"m=(\d+)", output)[1])
    assert 0 < moved < 20
    assert bytes_sent(output) == [4 * moved * 4 * 8 + 2 * (RANKS - 1) * 4 * 8 * RANKS]


def assert_stages_alternate(output):
    rows = re.findall(r"stage \d: (.*)  holds (\d)", output)
    assert [(re.sub("[^FB]", "", steps), int(held)) for steps, held in rows] == [
        ("FFFFBFBFBBBB", 4),
        ("FFFBFBFBFBBB", 3),
        ("FFBFBFBFBFBB", 2),
        ("FBFBFBFBFBFB", 1),
    ]
    assert bytes_sent(output) == [2 * 6 * (RANKS - 1) * 4 * 4 * 8]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_schemes_run_alone_and_with_uneven_pieces(ranks):
    for script in SCHEMES:
        counts = bytes_sent(on_simulated_ranks(script, [], ranks))
        assert {count > 0 for count in counts} == {ranks > 1}, script


def meet_in_the_middle_of_a_tick():
    """Stage 0 waits inside its F2 until stage 1 is inside its B1, and the other way round."""
    example = runpy.run_path(str(EXAMPLES / "one_f_one_b.py"))
    stages = [flow.placement("cpu", [rank]) for rank in range(2)]
    own_steps = []

    def take_step(stage, phase):
        if stage == flow.env.get_rank():
            own_steps.append(f"{phase}{sum(step[0] == phase for step in own_steps)}")
            if own_steps[-1] == ("F2", "B1")[stage]:
                flow.comm.barrier()

    def layer(stage, x):
        take_step(stage, "F")
        y = x.exp()
        y.register_hook(lambda _: take_step(stage, "B"))
        return y

    x = flow.zeros(1, placement=stages[0], sbp=flow.sbp.broadcast, requires_grad=True)
    batches = [x] * example["MICRO_BATCHES"]
    example["run_pipeline"]([partial(layer, 0), partial(layer, 1)], stages, batches)
    return " ".join(own_steps[:5])


def test_the_stages_of_1f1b_work_at_the_same_time():
    steps = results(processes(meet_in_the_middle_of_a_tick))
    assert steps == ["F0 F1 B0 F2 B1", "F0 B0 F1 B1 F2"]


def test_the_notebook_has_the_outputs_of_a_fresh_kernel(tmp_path, monkeypatch):
    for variable in JUPYTER_FOLDERS:
        monkeypatch.setenv(variable, str(tmp_path))
    saved = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    fresh = nbclient.NotebookClient(copy.deepcopy(saved), coalesce_streams=True).execute()
    outputs = [cell.get("outputs") for cell in fresh.cells]
    assert any(
        "image/svg+xml" in output.get("data", {}) for cell in outputs for output in cell or []
    )
    assert outputs == [cell.get("outputs") for cell in saved.cells], (
        "To renew them, run the notebook from the top and save it."
    )
