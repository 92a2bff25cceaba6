"""load_safetensors, full_state_dict, and plain state dicts in global modules."""

import json
import sys
from functools import partial

import pytest
import torch
import transformers
from backends import common_error, on_both, results, simulated
from layouts import GRID, assert_copies_agree, assert_same, on, on_ranks, sbp_of
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

import globaltensor as flow
from globaltensor._nn.safetensors_files import Stored
from globaltensor._values.box import volume
from globaltensor._values.errors import LayoutError

LAYOUTS = [("S0", None), ("S1", [3, 1, 2]), ("P", None), ("S0,S0", GRID), ("B,S1", GRID)]


def build(seed=0):
    torch.manual_seed(seed)
    embedding, head = torch.nn.Embedding(7, 2), torch.nn.Linear(2, 7)
    head.weight, norm = embedding.weight, torch.nn.BatchNorm1d(2)
    norm(torch.randn(4, 2))
    head.bias.requires_grad_(False)
    return torch.nn.Sequential(embedding, norm, head)


def laid_out(sbp, ranks=None, device="cpu"):
    layout = on(sbp, ranks)
    placement = flow.placement(device, layout["placement"].ranks)
    model = build(seed=1).to(device)
    model[2].weight = model[0].weight
    flow.to_global(model, placement, [flow.sbp.broadcast] * placement.ranks.ndim)
    return flow.to_global(model, sbp={"0.weight": layout["sbp"]})


def stored():
    return {name: x for name, x in build().state_dict().items() if name != "0.weight"}


@pytest.fixture
def file(tmp_path):
    save_file(stored(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_loaded(model):
    assert_same(list(model.state_dict().values()), list(build().state_dict().values()))
    assert_copies_agree(model.state_dict().values())
    assert model[2].weight is model[0].weight
    assert [x.requires_grad for x in model.parameters()] == [True, True, True, False]


def load_under_every_layout(file):
    for sbp, ranks in LAYOUTS:
        for device in "cpu", "meta":
            model = laid_out(sbp, ranks, device)
            before = model[0].weight
            with flow.strict():
                assert flow.load_safetensors(model, file) == ([], [])
            assert_loaded(model)
            assert sbp_of(model[0].weight) == sbp
            assert (model[0].weight is before) == (device == "cpu")


@on_both
def test_a_file_loads_under_every_layout(run, file):
    results(run(partial(load_under_every_layout, file), 4))


def test_each_rank_reads_only_its_slice(file, monkeypatch):
    read, counts = Stored.read, {}

    def counted(self, box, into):
        counts[flow.env.get_rank(), self.name] = volume(box)
        return read(self, box, into)

    monkeypatch.setattr(Stored, "read", counted)
    flow.simulate(lambda: flow.load_safetensors(laid_out("S0", [0, 2], "meta"), file), 3)
    assert [counts.get((rank, "2.weight")) for rank in range(3)] == [8, None, 6]


@pytest.fixture
def shards(tmp_path):
    files = {name: f"part{at % 2}.safetensors" for at, name in enumerate(stored())}
    for own in set(files.values()):
        save_file({k: x for k, x in stored().items() if files[k] == own}, tmp_path / own)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


@on_ranks(2)
def test_a_sharded_folder_loads_into_a_sharded_module_of_another_dtype(shards):
    model = flow.shard(laid_out("B", device="meta").double())
    flow.load_safetensors(model, shards)
    tokens = torch.tensor([1, 5, 6, 2])
    assert_same(model(flow.tensor(tokens, **on("S0"))), build().double()(tokens))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_what_does_not_fit_is_named_on_every_rank_and_nothing_changes(file, device):
    tensors = stored() | {"1.bias": torch.ones(3), "extra": torch.ones(1)}
    del tensors["2.bias"]
    save_file(tensors, file)

    def program():
        model = laid_out("S0", device=device)
        try:
            flow.load_safetensors(model, file)
        finally:
            assert model[0].weight.placement.type == device
            if device == "cpu":
                assert_same(model[0].weight, build(seed=1)[0].weight)

    text = common_error(simulated(program), ValueError)
    assert "1.bias has shape (3,), and in the module (2,)" in text
    assert "missing: 2.bias\n  not in the module: extra" in text


def test_without_strict_the_rest_is_loaded(file):
    save_file({"0.weight": torch.ones(7, 2), "extra": torch.ones(1)}, file)

    def program():
        model = laid_out("S0", device="meta")
        keys = flow.load_safetensors(model, file, strict=False)
        assert keys.unexpected_keys == ["extra"]
        assert keys.missing_keys == [k for k, x in model.state_dict().items() if x.is_meta]
        assert_same(model[2].weight, torch.ones(7, 2))

    flow.simulate(program)


def test_names_can_be_changed_or_left_out(file):
    save_file({f"model.{k}": x for k, x in stored().items()} | {"mask": torch.ones(1)}, file)
    model = laid_out("S0", device="meta")
    with pytest.raises(ValueError, match="one name, same"):
        flow.load_safetensors(model, file, rename=lambda name: "same")
    flow.load_safetensors(model, file, rename=lambda name: name.partition("model.")[2] or None)
    assert_loaded(model)


def test_files_that_differ_by_rank_are_noticed(tmp_path):
    def program():
        rank = flow.env.get_rank()
        save_file(build(seed=rank)[2].state_dict(), tmp_path / str(rank))
        flow.load_safetensors(laid_out("B")[2], tmp_path / str(rank))

    assert "at weight, for which the ranks' files" in common_error(simulated(program), LayoutError)


def test_tied_tensors_must_be_equal_in_the_file(file):
    def program():
        flow.load_safetensors(model := laid_out("S0"), file)
        assert_loaded(model)

    twin = stored()["2.weight"]
    save_file(stored() | {"0.weight": twin}, file)
    flow.simulate(program)
    twin[-1] += 1  # which only the last rank reads
    save_file(stored() | {"0.weight": twin}, file)
    assert "0.weight and 2.weight differ" in common_error(simulated(program), ValueError)


def test_a_buffer_that_no_file_has_is_never_left_uninitialised(file):
    class Forgetful(torch.nn.Sequential):
        def _init_weights(self, module):
            module.table[0] = 1

    def program(kind):
        model = kind(*laid_out("S0", device="meta"))
        table = model[0].weight.new_empty(3)
        model[1].register_buffer("table", table, persistent=False)
        flow.load_safetensors(model, file)

    for kind in torch.nn.Sequential, Forgetful:
        assert "1.table" in common_error(simulated(partial(program, kind)), ValueError)


def cut_short(folder):
    (folder / "part1.safetensors").write_bytes((folder / "part1.safetensors").read_bytes()[:-1])


def index_of(content):
    return lambda folder: (folder / "model.safetensors.index.json").write_text(content)


@pytest.mark.parametrize(
    ("damage", "kind", "text"),
    [
        (cut_short, ValueError, "part1.safetensors' is damaged"),
        (lambda x: (x / "part0.safetensors").unlink(), FileNotFoundError, "part0.safetensors"),
        (lambda x: (x / "model.safetensors.index.json").unlink(), ValueError, "the file that you"),
        (index_of("[1"), ValueError, "is no index"),
        (index_of('{"weight_map": {"a": "../b.safetensors"}}'), ValueError, "beside it"),
    ],
)
def test_bad_files(shards, damage, kind, text):
    damage(shards)
    outcomes = simulated(lambda: flow.load_safetensors(laid_out("S0"), shards))
    assert text in common_error(outcomes, kind)


def load_where_one_rank_lacks_the_file(file):
    flow.load_safetensors(laid_out("S0"), file.with_name("no") if flow.env.get_rank() else file)


@on_both
def test_a_failure_on_one_rank_is_raised_on_all(run, file):
    outcomes = run(partial(load_where_one_rank_lacks_the_file, file))
    assert "failed on rank 1" in common_error(outcomes, FileNotFoundError)


def test_the_extra_and_a_global_module_are_needed(file, monkeypatch):
    with pytest.raises(ValueError, match="Convert the module first"):
        flow.load_safetensors(build(), file)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        flow.load_safetensors(laid_out("S0"), file)


def test_a_dry_run_takes_the_file(file):
    def program():
        flow.load_safetensors(model := laid_out("S0", device="meta"), file)
        return model[0].weight.placement.type, model[0].weight.to_local().shape

    assert flow.dry_run(program, 4) == ("cpu", (2, 2))


@pytest.mark.parametrize(("sbp", "ranks"), LAYOUTS)
@on_ranks(4)
def test_a_plain_state_dict_goes_in_and_comes_out(sbp, ranks):
    model, plain = laid_out(sbp, ranks), build().state_dict()
    with flow.strict():
        model.load_state_dict(plain)
    assert_loaded(model)
    whole = flow.full_state_dict(model, rank=2)
    if flow.env.get_rank() != 2:
        assert whole == {}
        return
    torch.testing.assert_close(whole, plain, rtol=0, atol=0)
    assert {(type(x), x.requires_grad) for x in whole.values()} == {(torch.Tensor, False)}
    assert whole["0.weight"] is whole["2.weight"]
    assert whole._metadata == plain._metadata


def test_plain_state_dicts_must_agree():
    def program():
        laid_out("S0").load_state_dict(build(seed=flow.env.get_rank()).state_dict())

    assert "must not vary by rank" in common_error(simulated(program), RuntimeError)


@on_ranks(2)
def test_a_plain_source_must_agree_in_shape_and_marks_its_target():
    x, y, rank = flow.zeros(2, 2, **on("S0")), flow.zeros(2, 2, **on("S0")), flow.env.get_rank()
    with pytest.raises(RuntimeError, match="must not vary by rank"):
        x.copy_(torch.arange(2.0).view(1 + rank, 2 - rank))
    with pytest.raises(flow.OutOfStepError):
        [x.copy_(torch.ones(2)), y.copy_(-torch.ones(2))][rank].tolist()


@on_ranks(2)
def test_dtensors_come_out_whole_and_do_not_go_in():
    torch.distributed.init_process_group("gloo")
    sharded, expected = fully_shard(build()[2]), build()[2].state_dict()
    whole = flow.full_state_dict(sharded, rank=1)
    torch.testing.assert_close(whole, expected if flow.env.get_rank() else {})
    with pytest.raises(RuntimeError, match="from_dtensor"):
        laid_out("S0")[2].load_state_dict(sharded.state_dict())


@pytest.mark.parametrize("kind", ["Llama", "Gemma2", "Mixtral"])
def test_a_model_of_transformers_from_meta_to_its_own_files(kind, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 33, "head_dim": 4}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **heads, tie_word_embeddings=True)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path / "in", max_shard_size="2KB", save_original_format=False)
    tokens = torch.tensor([[1, 5, 9, 32]])

    def program():
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
        flow.to_global(model, flow.placement.all("meta"), flow.sbp.broadcast)
        flow.to_global(model, sbp={"*_proj.weight": flow.sbp.split(0)})
        flow.load_safetensors(model, tmp_path / "in")
        with flow.global_mode(flow.placement.all("cpu")):
            logits = model(flow.tensor(tokens, **on("B"))).logits
        assert_same(logits, plain(tokens).logits)
        with pytest.raises(RuntimeError, match="full_state_dict"):
            model.save_pretrained(tmp_path / "refused")
        if whole := flow.full_state_dict(model):
            model.save_pretrained(tmp_path / "out", state_dict=whole)

    flow.simulate(program)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=0)
