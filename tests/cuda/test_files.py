"""Pieces go between files and GPUs."""

import torch
import torch.distributed.checkpoint as dcp
from layouts import on_ranks
from safetensors.torch import save_file

import globaltensor as flow


@on_ranks(2)
def test_from_safetensors_through_a_sharded_checkpoint_on_cuda(tmp_path):
    torch.distributed.init_process_group("gloo")
    whole, file = {"weight": torch.arange(6.0).view(3, 2)}, tmp_path / str(flow.env.get_rank())
    save_file(whole, file)
    layer = flow.nn.Linear(2, 3, bias=False, device="meta")
    layer.to_global(flow.placement.all("meta"), flow.sbp.broadcast).to_global(sbp=flow.sbp.split(0))
    flow.load_safetensors(layer, file, device="cuda")
    assert layer.weight.to_local().is_cuda
    writer = dcp.FileSystemWriter(tmp_path / "sharded", per_thread_copy_ahead=0)  # no streams
    dcp.save(layer.state_dict(), storage_writer=writer)
    layer.to_global(sbp=flow.sbp.split(1)).load_state_dict({"weight": torch.zeros(3, 2)})
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path / "sharded")
    gathered = flow.full_state_dict(layer)
    torch.testing.assert_close(gathered, {} if flow.env.get_rank() else whole)
