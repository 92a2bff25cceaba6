"""``globaltensor run``, torchrun and OneFlow's launcher, as a user starts them.

A fresh interpreter takes seconds to import torch, so each run checks several things.
"""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from backends import HUNG_AFTER_S

from globaltensor.__main__ import main
from globaltensor._launch.processes import LOOPBACK_ONLY, job_status, loopback_store
from globaltensor.distributed import launch

ON_PROCESSES = ["run", "--backend", "processes"]
PRELUDE = """\
import os, pathlib, random, signal, sys, time
import globaltensor as flow
rank = flow.env.get_rank()
pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
x = flow.arange(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
"""
GATHER = "os.write(1, f'{rank} {x.tolist()} {sys.argv[1:]}\\n'.encode())"
GATHERED = ["0 [0, 1, 2, 3] ['--nnodes', '-n']", "1 [0, 1, 2, 3] ['--nnodes', '-n']"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Write a script whose own code starts on line 6. No process that ran it may outlive it."""

    def write(code):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(code).lstrip("\n"))
        return str(tmp_path / "job.py")

    monkeypatch.setattr(sys, "path", list(sys.path))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield write
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert [pid for pid in pids_in(tmp_path) if is_running(pid)] == []


def pids_in(folder):
    return {int(path.stem) for path in folder.glob("*.pid")} - {os.getpid()}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def finish(*command, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=HUNG_AFTER_S
    )
    return done.returncode, done.stdout.splitlines(), done.stderr


def test_pool_finds_the_script_and_a_thread_left_in_torch_does_not_abort(script):
    path = script("""
        import multiprocessing, threading, torch
        def own(number):
            return number + rank
        def work():
            while True:
                torch.ones(200, 200) @ torch.ones(200, 200)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            job = pool.map_async(own, [0, 10])
            x.tolist()
            print(job.get())
        threading.Thread(target=work, daemon=True).start()
        x.tolist()
    """)
    status, lines, _ = finish(sys.executable, "-m", "globaltensor", "run", path)
    assert (status, lines) == (0, ["[rank 0] [0, 10]", "[rank 1] [1, 11]"])


def test_both_backends_give_the_same_repeatable_output(script, capsys):
    path = script("""
        import neighbour, __main__
        numbers = random.random(), flow.rand(1), x.sum().item()
        print(__main__.rank, sys.argv[1:], neighbour.NAME, *numbers)
        sys.exit()
    """)
    Path(path).with_name("neighbour.py").write_text("NAME = 'neighbour'")
    assert main(["run", "-n", "2", path, "-n", "--backend"]) == 0
    del sys.modules["neighbour"]
    simulated = capsys.readouterr().out.splitlines()
    assert [line[:43] for line in simulated] == [
        f"[rank {rank}] {rank} ['-n', '--backend'] neighbour 0." for rank in range(2)
    ]
    assert main([*ON_PROCESSES, path, "-n", "--backend"]) == 0
    printed, errors = capsys.readouterr()
    assert (sorted(printed.splitlines()), errors) == (simulated, "")


FAILS = """
    x.tolist()
    if rank == 1:
        raise KeyError("oops")
    x.tolist()
"""


def test_simulated_exception_shows_its_line_and_rank(script, capsys):
    path = script(FAILS)
    assert main(["run", path]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert lines[1] == f'  File "{path}", line 8, in <module>'
    assert lines[-2:] == ["KeyError: 'oops'", "Raised on rank 1 of 2."]


def test_exception_in_a_process_reaches_the_other(script, capsys):
    path = script(FAILS)
    assert main([*ON_PROCESSES, path]) == 1
    errors = capsys.readouterr().err
    assert f'[rank 1]   File "{path}", line 8' in errors
    assert f"cpu [0, 1], at {path}:9\n" in errors
    assert "[rank 0]   rank 1: has exited: it raised KeyError: 'oops'" in errors


@pytest.mark.parametrize(("code", "status"), [(7, 7), ("no data", 1)])
def test_simulated_exit_code_is_passed_on(code, status, script, capsys):
    with pytest.raises(SystemExit) as caught:
        main(["run", script(f"rank == 1 and sys.exit({code!r})\nx.tolist()")])
    assert caught.value.code == status
    assert capsys.readouterr().err == f"[rank 1] exited with {code!r}\n"


def test_exit_code_of_a_process_is_passed_on_and_a_busy_rank_is_stopped(script, monkeypatch):
    monkeypatch.setattr("globaltensor._launch.processes._GRACE_AFTER_FAILURE_S", 0.1)
    path = script("x.tolist()\nos._exit(7) if rank else time.sleep(1000)")
    assert main([*ON_PROCESSES, path]) == 7


@pytest.mark.parametrize(
    ("codes", "status"), [([0, 0], 0), ([0, 1], 1), ([1, 7, 0], 7), ([1, -signal.SIGKILL], 137)]
)
def test_status_is_that_of_the_likely_cause(codes, status):
    assert job_status(codes) == status


def test_ctrl_c_stops_simulated_ranks(script, capsys):
    path = script("""
        if rank == 1:
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                time.sleep(0.01)
        x.tolist()
    """)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["run", path]) == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert capsys.readouterr().err == "globaltensor: interrupted; every rank was stopped\n"


def test_ctrl_c_stops_busy_and_waiting_processes(script):
    path = script("x.tolist()\nprint('up')\ntime.sleep(1000) if rank else x.tolist()")
    with subprocess.Popen(
        [sys.executable, "-m", "globaltensor", *ON_PROCESSES, path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        # A test run in the background ignores the signal, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            assert [job.stdout.readline()[-3:] for _ in range(2)] == ["up\n"] * 2
        finally:
            os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        errors = job.communicate(timeout=HUNG_AFTER_S)[1]
    assert job.returncode == 130
    assert errors.endswith("globaltensor: interrupted; every rank was stopped\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "1025", __file__], "1 to 1024 ranks"),
        (["-n", "0", __file__], "1 to 1024 ranks"),
        (["--backend", "mpi", __file__], "invalid choice"),
        (["missing.py"], "there is no file 'missing.py'"),
    ],
)
def test_bad_command_line_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err


def test_torchrun_with_a_process_group_of_the_users(script):
    path = script(f"""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        {GATHER}
        dist.barrier()
        dist.destroy_process_group()
    """)
    # torchrun's own store would listen on every interface. It shares one of its own process.
    torchrun = f"""if True:
        from {loopback_store.__module__} import loopback_store
        from torch.distributed.run import main
        with loopback_store() as port:
            flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={{port}}"]
            main([*flags, "--", {path!r}, "--nnodes", "-n"])
    """
    status, lines, errors = finish(
        sys.executable, "-c", torchrun, OMP_NUM_THREADS="1", **LOOPBACK_ONLY
    )
    assert (status, sorted(lines), errors) == (0, GATHERED, "")


def test_oneflows_launcher_passes_arguments_and_the_exit_code_on(script):
    path = script(f"{GATHER}\nx.tolist()\nsys.exit(7 * rank)")
    command = sys.executable, "-m", launch.__name__, "--nproc_per_node", "2", path, "--nnodes", "-n"
    status, lines, _ = finish(*command)
    assert (status, sorted(lines)) == (7, GATHERED)


@pytest.mark.parametrize(
    "flags", [["--node_rank=1"], ["--nproc_per_node=0"], ["--redirect_stdout_and_stderr"]]
)
def test_oneflows_launcher_refuses_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        launch.main([*flags, "job.py"])
    assert flags[0].partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


ENDINGS = """
    import atexit, concurrent.futures, multiprocessing, threading
    class Number(int):
        pass
    def load(number):
        time.sleep(0.01)
        return Number(number + rank)
    def late():
        time.sleep(0.2)
        print("thread of", flow.env.get_rank())
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        print([x.sum().item() * each for each in pool.map(load, map(Number, range(4)))])
    atexit.register(lambda: print("at exit", flow.env.get_rank(), x.tolist()))
    atexit.unregister(atexit.register(lambda: print("withdrawn")))
    threading.Thread(target=late).start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    sys.exit()
"""


@pytest.mark.parametrize("backend", ["simulated", "processes"])
def test_script_with_a_pool_a_thread_and_an_exit_handler(backend, script):
    command = sys.executable, "-m", "globaltensor", "run", "--backend", backend, script(ENDINGS)
    status, lines, errors = finish(*command, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (status, errors) == (0, "")
    for rank in range(2):
        assert [line[9:] for line in lines if line.startswith(f"[rank {rank}]")] == [
            str([6 * (number + rank) for number in range(4)]),
            f"thread of {rank}",
            f"at exit {rank} [0, 1, 2, 3]",
        ]


@pytest.mark.parametrize(("code", "lines"), [(0, ["[rank 0] done", "[rank 1] done"]), (7, [])])
def test_os_exit_ends_a_simulated_rank_without_its_clean_up(code, lines, script):
    path = script(f"""
        import atexit
        x.tolist()
        if rank == 0 or not {code}:
            atexit.register(print, "at exit")
            try:
                {code} or print("done")
                os._exit({code})
            finally:
                print("finally")
    """)
    assert finish(sys.executable, "-m", "globaltensor", "run", path) == (code, lines, "")


def test_os_exit_in_a_thread_of_a_simulated_rank_is_no_success(script):
    path = script("import threading\nthreading.Thread(target=os._exit, args=[0]).start()")
    status, _, errors = finish(sys.executable, "-m", "globaltensor", "run", path)
    assert status == 1
    assert "Use --backend processes" in errors
