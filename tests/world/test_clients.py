"""Libraries that are built on torch.distributed run on simulated ranks, and match plain torch."""

import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import init_device_mesh as make_mesh
from torch.distributed.tensor import parallel as tensor_parallel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import globaltensor as flow

BATCH = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))


def on_ranks(size):
    """Run a test on each rank of a simulation, in the default group."""

    def decorate(test):
        @functools.wraps(test)
        def simulate(**fixtures):
            flow.simulate(lambda: (dist.init_process_group("gloo"), test(**fixtures)), size)

        return simulate

    return decorate


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trained(model, rows=BATCH, optimizer=None, backward=torch.Tensor.backward):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(rows).square().mean())
        optimizer.step()
    return [whole(parameter) for parameter in model.parameters()]


@on_ranks(3)
def test_distributed_data_parallel():
    rank = dist.get_rank()
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        model = network()
        model[0].bias.data += rank  # rank 0's counts
        model = DistributedDataParallel(model, **options)
        if not options:
            model.register_comm_hook(None, default_hooks.allreduce_hook)
        assert_close(trained(model, BATCH.chunk(3)[rank]), trained(network()))


@on_ranks(2)
def test_join_of_ranks_with_uneven_batches():
    rank = dist.get_rank()
    model, truth = DistributedDataParallel(network()), network()
    with model.join():
        for _ in range(1 + rank):
            model.zero_grad()
            model(BATCH).sum().backward()
    (truth(BATCH).sum() / 2).backward()
    if rank:
        assert_close([x.grad for x in model.parameters()], [x.grad for x in truth.parameters()])


@on_ranks(4)
def test_dtensor_with_uneven_pieces():
    mesh, value = make_mesh("cpu", (2, 2)), torch.arange(35.0).view(5, 7)
    layouts = [[a, b] for a in (Shard(0), Shard(1)) for b in (Shard(0), Shard(1), Replicate())]
    for source in layouts:
        x = distribute_tensor(value, mesh, source)
        for target in layouts:
            assert_close(x.redistribute(mesh, target).full_tensor(), value)
        assert_close((x @ x.t()).relu().full_tensor(), value @ value.t())
    assert_close(DTensor.from_local(value, mesh, [Partial(), Partial()]).full_tensor(), 4 * value)


@on_ranks(4)
def test_fully_shard_on_one_axis_and_on_two():
    rank = dist.get_rank()
    for shape, names in ((4,), ("shard",)), ((2, 2), ("replicate", "shard")):
        model, mesh = network(), make_mesh("cpu", shape, mesh_dim_names=names)
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
        assert_close(trained(model, BATCH.chunk(4)[rank]), trained(network()))


@on_ranks(2)
def test_parallelize_module_and_loss_parallel():
    mesh = make_mesh("cpu", (2,))
    plan = {"0": tensor_parallel.ColwiseParallel(), "2": tensor_parallel.RowwiseParallel()}
    model = tensor_parallel.parallelize_module(network(), mesh, plan)
    assert_close(trained(model), trained(network()))

    labels, plain = torch.arange(12) % 4, BATCH.clone().requires_grad_()
    logits = distribute_tensor(BATCH, mesh, [Shard(1)]).requires_grad_()
    with tensor_parallel.loss_parallel():
        F.cross_entropy(logits, labels).backward()
    F.cross_entropy(plain, labels).backward()
    assert_close(logits.grad.full_tensor(), plain.grad)


@on_ranks(3)
def test_pipeline_schedules():
    rank = dist.get_rank()
    truth = network()
    F.mse_loss(truth(BATCH), -BATCH).backward()
    for kind in pipelining.ScheduleGPipe, pipelining.Schedule1F1B:
        layer = network()[rank]
        stage = pipelining.PipelineStage(layer, rank, 3, torch.device("cpu"))
        schedule = kind(stage, n_microbatches=4, loss_fn=F.mse_loss)
        schedule.step(*[BATCH] * (rank == 0), **({"target": -BATCH} if rank == 2 else {}))
        assert_close(*([x.grad for x in each.parameters()] for each in (layer, truth[rank])))


@on_ranks(3)
def test_checkpoint_is_saved_in_pieces_and_loaded_under_another_layout(tmp_path):
    mesh = make_mesh("cpu", (3,))
    saved = {"x": distribute_tensor(BATCH, mesh, [Shard(0)])}
    saving = checkpoint.async_save(saved, checkpoint_id=tmp_path / "early")
    checkpoint.save(saved, checkpoint_id=tmp_path)
    saving.result()
    state = {"x": distribute_tensor(torch.zeros(12, 4), mesh, [Shard(1)])}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert_close(state["x"].full_tensor(), BATCH)
    assert len(list(tmp_path.rglob("*.distcp"))) == 2 * 3


@on_ranks(3)
def test_distributed_sampler():
    rank = dist.get_rank()
    loader = DataLoader(BATCH, batch_size=4, sampler=DistributedSampler(BATCH, shuffle=False))
    assert_close(list(loader), [BATCH[rank::3]])


def test_accelerate():
    from accelerate import Accelerator, PartialState

    def program():
        accelerator, model = Accelerator(cpu=True), network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(BATCH, 4))
        (rows,) = loader
        assert_close(accelerator.gather(rows), BATCH)
        assert_close(trained(model, rows, optimizer, accelerator.backward), trained(network()))
        return accelerator.process_index, PartialState().process_index, accelerator.num_processes

    assert flow.simulate(program, 3) == [(rank, rank, 3) for rank in range(3)]
    assert not PartialState._shared_state
