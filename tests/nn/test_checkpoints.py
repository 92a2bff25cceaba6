"""save, load and load_state_dict."""

import errno
import os
import resource
import signal
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from backends import common_error, on_both, processes, results, simulated
from layouts import assert_same, on, on_ranks

import globaltensor as flow

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
# Written by release 0.1.0. Never write it again: every release must open it.
OLD_FILE = Path(__file__).parents[1] / "data" / "checkpoint-0.1.0.pt"
WHOLE = torch.arange(15.0).reshape(5, 3)
Pair = namedtuple("Pair", "first second")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def spread(whole, sbp, ranks=None):
    placement = flow.placement("cpu", ranks) if ranks else flow.placement.all("cpu")
    return flow.tensor(whole, placement=placement, sbp=sbp)


def save_and_load_on_an_outsider(path):
    rank = flow.env.get_rank()
    terms = flow.tensor(WHOLE * (rank + 1)).to_global(flow.placement("cpu", [0, 1]), P)
    state = {"rows": spread(WHOLE, S(0), [1, 0]), "sum": [terms], "local": torch.tensor(rank)}
    path = path if rank == 2 else None
    flow.save(state | {"again": terms, "rank": rank}, path, global_dst_rank=2)
    state = flow.load(path, global_src_rank=2)
    assert state.pop("again") is state["sum"][0]
    tensors = [state["rows"], state["sum"][0], state["local"]]
    assert {(x.placement, x.sbp) for x in tensors} == {(flow.placement("cpu", [2]), (B,))}
    return [x.tolist() for x in tensors], state["rank"]


@on_both
def test_named_rank_writes_and_reads_whole_values_that_it_does_not_hold(run, path):
    expected = [WHOLE.tolist(), (3 * WHOLE).tolist(), 2], 2
    assert results(run(partial(save_and_load_on_an_outsider, path), 3)) == [expected] * 3


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.complex64, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("whole", [WHOLE, WHOLE[:0], WHOLE[1, 1]], ids=["full", "empty", "0-dim"])
def test_dtype_and_shape_are_kept(whole, dtype, path):
    whole = whole.to(dtype)

    def program():
        flow.save(spread(whole, S(0) if whole.ndim else B), path, global_dst_rank=1)
        x = flow.load(path, global_src_rank=0)
        return x.dtype, x.shape, x.tolist()

    assert flow.simulate(program) == [(dtype, whole.shape, whole.tolist())] * 2


def test_ranks_do_not_share_what_they_load(path):
    flow.save({"seen": []}, path)

    def program():
        seen = flow.load(path, global_src_rank=0)["seen"]
        seen.append(flow.env.get_rank())
        return seen

    assert flow.simulate(program, 3) == [[0], [1], [2]]


@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")
def test_local_values_round_trip(path):
    values = [None, True, -(2**70), 0.5, 1j, "é", b"\xff", torch.int8, torch.device("cpu")]
    values += [torch.Size([2]), (1,), {2}, Counter({3: 2}), OrderedDict(b=1, a=2), {(1, 2): 3}]
    changed = [np.float64(0.5), np.int32(2), np.True_, Pair(1, 2), defaultdict(list, a=[1])]
    tensors = [flow.tensor(WHOLE).t(), torch.nn.Parameter(WHOLE), WHOLE.to_sparse()]
    flow.save([values, changed, tensors], str(path))
    loaded = flow.load(path)
    assert repr(loaded[:2]) == repr([values, [0.5, 2, True, (1, 2), {"a": [1]}]])
    for x, saved in zip(loaded[2], tensors, strict=True):
        assert type(x) is flow.Tensor
        assert not x.requires_grad
        assert torch.equal(x.to_dense(), saved.to_dense())


def test_plain_torch_opens_the_file_without_this_package(path):
    def program():
        model = flow.nn.BatchNorm1d(3).to_global(flow.placement.all("cpu"), B)
        state = {"model": model.state_dict(), "weight": model.weight, "local": flow.ones(2)}
        flow.save(state, path, global_dst_rank=0)

    flow.simulate(program)
    script = """if True:
        import sys, torch
        sys.modules["globaltensor"] = None
        state = torch.load(sys.argv[1], weights_only=True)
        torch.nn.BatchNorm1d(3).load_state_dict(state["model"])
        print(state["weight"], state["local"], state["model"]._metadata[""])
    """
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed == "tensor([1., 1., 1.]) tensor([1., 1.]) {'version': 2}\n"


def test_file_from_the_first_release_opens():
    def program():
        state = flow.load(OLD_FILE, global_src_rank=1)
        model = flow.nn.Linear(3, 5, bias=False).to_global(flow.placement.all("cpu"), B)
        optimizer = torch.optim.SGD(model.to_global(sbp=S(1)).parameters())
        model.load_state_dict(state["model"])
        flow.load_state_dict(optimizer, state["optimizer"])
        momentum = optimizer.state[model.weight]["momentum_buffer"]
        return model.weight.tolist(), momentum.tolist(), optimizer.param_groups[0]["lr"], state["n"]

    expected = (WHOLE / 2).tolist(), WHOLE.tolist(), 0.5, (7, "steps", None)
    assert flow.simulate(program, 3) == [expected] * 3


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_files_from_torch_save_open(options, path):
    torch.save({"x": torch.nn.Parameter(WHOLE)}, path, **options)
    assert torch.equal(flow.load(path)["x"], WHOLE)


class Model(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = flow.nn.Linear(3, 7), flow.nn.Linear(7, 2)
        self.scale = flow.nn.Parameter(flow.tensor(1.5))

    def forward(self, x):
        return self.down(self.up(x).tanh()) * self.scale


def train(make_optimizer, ranks, sbp, steps, load_from=None, save_to=None):
    """Return the losses, for a local model if there are no ``ranks``."""
    torch.manual_seed(1 if load_from else 0)
    model, x = Model().double(), flow.tensor(WHOLE.double() / 10)
    if ranks:
        placement = flow.placement("cpu", ranks)
        model.to_global(placement, B).to_global(sbp=sbp)
        x = x.to_global(placement, B).to_global(sbp=B if isinstance(sbp, dict) else S(0))
    optimizer = make_optimizer(model.parameters())
    if load_from:
        state = flow.load(load_from, global_src_rank=0 if ranks else None)
        model.load_state_dict(state["model"])
        flow.load_state_dict(optimizer, state["optimizer"])
        for parameter, own in optimizer.state.items() if ranks else ():
            like = [x for x in own.values() if x.shape == parameter.shape and x.ndim]
            assert all((x.placement, x.sbp) == (placement, parameter.sbp) for x in like)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if save_to:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        flow.save(state, save_to, global_dst_rank=0)
    return losses


TENSOR_PARALLEL = {"up.*": S(0), "down.weight": S(1)}
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, lr=0.05, amsgrad=True),
    "Adam, tensor lr": partial(torch.optim.Adam, lr=torch.tensor(0.05)),
    "NAdam": partial(torch.optim.NAdam, lr=0.05),
    "ASGD": partial(torch.optim.ASGD, lr=0.05),
    "Adafactor": partial(torch.optim.Adafactor, lr=0.05),
}


@pytest.mark.parametrize(
    ("run", "name"), [*((simulated, name) for name in OPTIMIZERS), (processes, "AdamW")]
)
def test_training_resumes_under_another_layout_and_world_size(run, name, path):
    training = partial(train, OPTIMIZERS[name])
    uninterrupted = training(None, None, steps=5)
    results(run(partial(training, [0, 1], TENSOR_PARALLEL, steps=2, save_to=path), 2))
    resumed = [
        training(None, None, steps=3, load_from=path),
        *results(run(partial(training, [0, 1, 2], B, steps=3, load_from=path), 3)),
        *results(run(partial(training, [3, 1, 2], TENSOR_PARALLEL, steps=3, load_from=path), 4)),
    ]
    assert resumed == [pytest.approx(uninterrupted[2:], rel=1e-6)] * 8


def stepped_optimizer(weight):
    optimizer = torch.optim.Adam([weight.requires_grad_()])
    weight.sum().backward()
    optimizer.step()
    return optimizer


def test_optimizer_does_not_write_into_the_state_that_it_loaded():
    def program():
        state = stepped_optimizer(spread(WHOLE, S(0))).state_dict()
        before = {name: x.tolist() for name, x in state["state"][0].items()}
        optimizer = stepped_optimizer(spread(WHOLE, S(0)))
        flow.load_state_dict(optimizer, state)
        optimizer.step()
        assert {name: x.tolist() for name, x in state["state"][0].items()} == before

    flow.simulate(program)


def test_load_state_dict_refuses_what_does_not_fit():
    def program():
        optimizer = stepped_optimizer(spread(WHOLE, S(0)))
        with pytest.raises(ValueError, match=r"\['exp_avg'\] is local"):
            flow.load_state_dict(optimizer, stepped_optimizer(WHOLE.clone()).state_dict())
        with pytest.raises(ValueError, match="parameter group"):
            flow.load_state_dict(optimizer, torch.optim.Adam([WHOLE, -WHOLE]).state_dict())
        with pytest.raises(ValueError, match='"param_groups"'):
            flow.load_state_dict(optimizer, {"optimizer": optimizer.state_dict()})
        with pytest.raises(TypeError, match="own load_state_dict"):
            flow.load_state_dict(Model(), {})

    flow.simulate(program)


@pytest.mark.parametrize(
    ("make", "rank", "kind", "message"),
    [
        (lambda: {"a": [spread(WHOLE, B)]}, None, TypeError, "obj['a'][0] is a global tensor"),
        (lambda: {"m": Model()}, 1, TypeError, "obj['m'] is of type Model. Save its state_dict()"),
        (lambda: [np.ones(2)], 1, TypeError, "obj[0] is of type ndarray"),
        (lambda: [2**5000], 0, TypeError, "weights_only"),
        (lambda: {B: 1}, None, TypeError, "a key of obj"),
        (lambda: spread(WHOLE, B).to("meta"), 0, RuntimeError, "meta"),
        (lambda: WHOLE.to("meta"), 0, RuntimeError, "meta"),
        (lambda: WHOLE, 2, ValueError, "from 0 to 1"),
        (lambda: WHOLE, -1, ValueError, "from 0 to 1"),
        (lambda: WHOLE, True, ValueError, "global_dst_rank=True"),
    ],
)
def test_save_refuses_on_every_rank_and_writes_nothing(make, rank, kind, message, path):
    assert message in common_error(simulated(lambda: flow.save(make(), path, rank)), kind)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("call", [partial(flow.save, WHOLE), flow.load])
def test_ranks_must_name_the_same_rank(call, path):
    text = common_error(simulated(lambda: call(path, flow.env.get_rank())), ValueError)
    assert "_rank=0\n  rank 1: global_" in text


def save_with_little_room(path):
    x = spread(torch.ones(100_000), S(0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(OSError, match="save failed on rank 1") as caught:
        flow.save(x, path, global_dst_rank=1)
    return caught.value.errno, caught.value.filename, x.sum().item()


def test_failed_write_raises_on_every_rank_and_keeps_the_earlier_file(path):
    flow.save(WHOLE, path)
    outcomes = processes(partial(save_with_little_room, path))
    assert results(outcomes) == [(errno.EFBIG, str(path), 100_000)] * 2
    assert torch.equal(flow.load(path), WHOLE)
    assert list(path.parent.iterdir()) == [path]


def test_full_disk_that_shows_only_on_flushing_keeps_the_earlier_file(path, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flow.save(WHOLE, path)
    monkeypatch.setattr(os, "fsync", no_room)
    assert "No space left" in common_error(simulated(lambda: flow.save(1, path, 0)), OSError)
    assert torch.equal(flow.load(path), WHOLE)


def die_while_saving(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    save_with_little_room(path)


def test_killed_save_keeps_the_earlier_file(path):
    flow.save(WHOLE, path)
    survivor, writer = processes(partial(die_while_saving, path))
    assert writer.args == (-signal.SIGXFSZ,)
    assert "rank 1: has died" in str(survivor)
    assert torch.equal(flow.load(path), WHOLE)


def test_save_keeps_links_and_permissions(path):
    flow.save(1, path)
    path.chmod(0o640)
    link = path.with_name("latest.pt")
    link.symlink_to(path.name)
    flow.save(2, link)
    assert (link.is_symlink(), flow.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o640)


def test_save_replaces_only_regular_files(path):
    with pytest.raises(IsADirectoryError):
        flow.save(1, path.parent)
    with pytest.raises(FileNotFoundError, match=r"inside\.pt'"):
        flow.save(1, path / "inside.pt")
    os.mkfifo(path)
    with pytest.raises(OSError, match="Not a regular file"):
        flow.save(1, path)


@on_both
@pytest.mark.parametrize(
    ("content", "kind"),
    [(None, FileNotFoundError), (b"", ValueError), (OLD_FILE.read_bytes()[:-30], ValueError)],
    ids=["missing", "empty", "cut short"],
)
def test_bad_file_raises_on_every_rank(run, content, kind, path):
    if content is not None:
        path.write_bytes(content)
    text = common_error(run(partial(flow.load, path, global_src_rank=1), 3), kind)
    assert "load failed on rank 1" in text
    assert str(path) in text


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_changed_byte_never_changes_a_value(path):
    flow.save({"x": WHOLE, "n": 3}, path)
    intact, expected, refused = path.read_bytes(), repr(flow.load(path)), 0
    for at in range(len(intact)):
        path.write_bytes(intact[:at] + bytes([intact[at] ^ 0x10]) + intact[at + 1 :])
        try:
            assert repr(flow.load(path)) == expected, f"byte {at}"
        except ValueError:
            refused += 1
    assert refused > WHOLE.nbytes


def test_load_runs_no_code_from_the_file(path, monkeypatch):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "made"),)

    torch.save(MakesFolder(), path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(ValueError, match="could run code"):
        flow.load(path)
    assert list(path.parent.iterdir()) == [path]


def nested(depth, wrap):
    tree = torch.ones(2)
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def containing_itself():
    tree = {"w": torch.ones(2), "all": []}
    tree["all"] += [tree, tree]
    return tree


@pytest.mark.parametrize("rank", [None, 0])
@pytest.mark.parametrize(
    "make", [containing_itself, *(partial(nested, n, lambda x: [x]) for n in (201, 5000))]
)
@on_ranks(2)
def test_cyclic_or_deep_checkpoint_is_refused(make, rank, tmp_path):
    with pytest.raises(ValueError, match=r"nested at most \d+ deep, and none may contain itself"):
        flow.save(make(), tmp_path / "file", global_dst_rank=rank)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rank", [None, 0])
@pytest.mark.parametrize("wrap", [lambda x: [x, x], lambda x: OrderedDict({0: x})])
@on_ranks(2)
def test_deepest_checkpoint_opens_also_if_its_parts_repeat(wrap, rank, tmp_path):
    flow.save(nested(200, wrap), tmp_path / "file", global_dst_rank=0)
    tree = flow.load(tmp_path / "file", global_src_rank=rank)
    for _ in range(200):
        tree = tree[0]
    assert_same(tree, torch.ones(2))


def test_cyclic_file_and_container_are_refused(tmp_path):
    torch.save(containing_itself(), tmp_path / "file")
    with pytest.raises(ValueError, match="none may contain itself"):
        flow.load(tmp_path / "file")
    with pytest.raises(ValueError, match="none may contain itself"):
        flow.to_global(containing_itself(), **on("B"))


def test_file_as_deep_as_the_first_release_could_write_opens(tmp_path):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        torch.save(nested(499, lambda x: {0: x}), tmp_path / "file")
    finally:
        sys.setrecursionlimit(limit)
    tree = flow.load(tmp_path / "file")
    for _ in range(499):
        tree = tree[0]
    assert_same(tree, torch.ones(2))
