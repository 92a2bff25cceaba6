"""%ranks, in a real kernel."""

import os

import pytest
from backends import HUNG_AFTER_S
from documents import JUPYTER_FOLDERS
from jupyter_client.manager import start_new_kernel

import globaltensor as flow

PAIR = "flow.ones(2, placement=flow.placement('cpu', [0, 1]), sbp=flow.sbp.broadcast)"


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a cell, and returns each output as its kind and its content."""
    folders = dict.fromkeys(JUPYTER_FOLDERS, str(tmp_path))
    manager, client = start_new_kernel(HUNG_AFTER_S, env=os.environ | folders)

    def run(cell, interrupt_at=None):
        outputs = []

        def keep(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                is_same = outputs and outputs[-1][0] == content["name"]
                outputs.append(
                    (content["name"], (outputs.pop()[1] if is_same else "") + content["text"])
                )
                if interrupt_at and interrupt_at in content["text"]:
                    manager.interrupt_kernel()
            elif kind == "error":
                outputs.append((content["ename"], "\n".join(content["traceback"])))
            elif "data" in content:
                outputs.append((kind, content["data"]))

        client.execute_interactive(
            cell, output_hook=keep, timeout=HUNG_AFTER_S, stop_on_error=False
        )
        return outputs

    run.complete = lambda text: client.complete(text, reply=True)["content"]["matches"]
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def result(text):
    return [("execute_result", {"text/plain": text})]


# One test, as a kernel takes seconds to start.
def test_a_notebook(run):
    run("import globaltensor as flow, time, sys\nx = 'of the kernel'\nmine = []")
    assert "%ranks 2" in run(PAIR)[0][1]
    assert "cell of its own" in run("%load_ext globaltensor\n%ranks 2\nprint(1)")[0][1]
    assert run("'mine' in dir()") == result("False")
    check_output(run)
    check_errors(run)
    check_magics(run)

    assert "from 1 to 1024" in run("%ranks many")[0][1]
    assert run("%ranks 4\n'x' in dir(), flow.env.get_world_size()") == result("(False, 4)")
    assert run("%ranks off\nx, flow.env.get_world_size()") == result("('of the kernel', 1)")
    assert run("flow.simulate(flow.env.get_rank), 'rank' in dir()") == result("([0, 1], False)")
    run("%ranks 2")
    assert run(">>> # ranks: 3\n>>> flow.env.get_world_size()") == result("3")
    run("%unload_ext globaltensor")
    assert run("flow.env.get_world_size()") == result("1")


def check_output(run):
    assert run("""
rank = flow.env.get_rank()
x = flow.arange(4.0, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
print("shared")
print(rank)
x.tolist()""") == [("stdout", "shared\n[rank 0] 0\n[rank 1] 1\n"), *result("[0.0, 1.0, 2.0, 3.0]")]
    assert run("rank") == result("[rank 0] 0\n[rank 1] 1")
    assert run("x;") == []
    assert run("print('a', end='')\nprint('b')") == [("stdout", "ab\n")]
    assert run("if rank: print('a', file=sys.stderr)") == [("stderr", "[rank 1] a\n")]
    assert (
        run("if rank == 0: flow.comm.send(flow.ones(1), 1)\nif rank == 1: y = flow.comm.recv(0)")
        == []
    )

    ((kind, picture),) = run("flow.show(x)")
    assert (kind, picture["text/html"].count("<svg")) == ("execute_result", 1)
    kinds = [kind for kind, _ in run("for _ in 1, 2:\n    print(rank)\n    display(flow.show(x))")]
    assert kinds == ["stdout", "display_data"] * 2
    ((_, graph),) = run("with flow.record() as graph:\n    x.tolist()\ngraph")
    assert "all-gather for tolist</td>" in graph["text/html"]


def check_errors(run):
    ((name, text),) = run("def f():\n    return 1 / 0\nf()\nafter = 1")
    assert (name, text.count("Traceback"), text.count("File ")) == ("ZeroDivisionError", 1, 2)
    assert "return 1 / 0" in text
    ((name, text),) = run("x if rank else None")
    assert name == "OutOfStepError"
    assert "[rank 1]   rank 0: has finished" in text
    cell = "for _ in [1]:\n    print('begun'); x.tolist(); rank or time.sleep(999); x.tolist()"
    assert run(cell, interrupt_at="begun") == [
        ("stdout", "begun\n"),
        ("KeyboardInterrupt", "KeyboardInterrupt"),
    ]
    assert run("x.sum().item(), 'after' in dir()") == result("(6.0, False)")


def check_magics(run):
    assert run("!echo once") == [("stdout", "once\r\n")]
    assert run("%%time\ntotal = x.sum().item() + rank")[0][1].count("Wall time") == 1
    assert run("total") == result("[rank 0] 6.0\n[rank 1] 7.0")
    assert "total" in run.complete("tota")
    assert "tensor(size=(4,)" in run("%whos")[0][1]
    run("%cd /\n%env COLOUR=red")
    assert run("import os; os.getcwd(), os.environ['COLOUR']") == result("('/', 'red')")
    assert run("%ranks") == [("stdout", "Cells run on 2 ranks.\n")]


def test_outside_ipython_the_error_names_the_commands():
    with pytest.raises(ValueError, match="globaltensor repl -n 2, or globaltensor run -n 2"):
        flow.ones(2, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.broadcast)
