"""Record a training step of tiny `transformers` models, and compare its bytes with the papers'."""

import argparse
import copy
from fnmatch import fnmatchcase

import torch
import transformers as hf

import globaltensor as flow

RANKS = 4
_draws = torch.Generator().manual_seed(0)
IDS = torch.randint(3, 512, (4, 32), generator=_draws)
TEXT = {"input_ids": IDS, "labels": IDS}
IMAGES = {"pixel_values": torch.randn(4, 3, 32, 32, generator=_draws), "labels": IDS[:, 0] % 2}
SPEECH = {"input_features": torch.randn(4, 8, 64, generator=_draws), "labels": IDS}
SOUND = {"input_values": torch.randn(4, 134, generator=_draws), "labels": IDS[:, :6]}
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "use_cache": False,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WHISPER = {
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_mel_bins"], 8),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 128),
    **dict.fromkeys(["max_source_positions", "max_target_positions"], 32),
    "decoder_layers": 2,
    "decoder_start_token_id": 1,
}
WAV2VEC = {
    "conv_dim": [16, 16],
    "conv_stride": [2, 2],
    "conv_kernel": [4, 4],
    "num_conv_pos_embeddings": 8,
    "mask_time_prob": 0.0,
    "layerdrop": 0.0,
}
T5 = {"d_kv": 8, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}
QKV = "q_proj k_proj v_proj"
LLAMA = f"{QKV} gate_proj up_proj", "o_proj down_proj"
FUSED = "query_key_value dense_h_to_4h", "*attention.dense dense_4h_to_h"
# A class, further sizes, a batch, and the layers that are split by outputs and by inputs.
MODELS = {
    "Llama": (hf.LlamaForCausalLM, {}, TEXT, *LLAMA),
    "Gemma 2": (hf.Gemma2ForCausalLM, {}, TEXT, *LLAMA),
    "GPT-NeoX": (hf.GPTNeoXForCausalLM, {}, TEXT, *FUSED),
    "BERT": (hf.BertForMaskedLM, {}, TEXT, "query key value intermediate.dense", "output.dense"),
    "T5": (hf.T5ForConditionalGeneration, T5, TEXT, "q k v wi relative_attention_bias", "o wo"),
    "ViT": (
        hf.ViTForImageClassification,
        {"image_size": 32, "patch_size": 8},
        IMAGES,
        f"{QKV} fc1",
        "o_proj fc2",
    ),
    "ConvNeXt": (
        hf.ConvNextForImageClassification,
        {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2},
        IMAGES,
        "pwconv1",
        "pwconv2",
    ),
    "Whisper": (hf.WhisperForConditionalGeneration, WHISPER, SPEECH, f"{QKV} fc1", "out_proj fc2"),
    "Wav2Vec2": (
        hf.Wav2Vec2ForCTC,
        WAV2VEC,
        SOUND,
        f"{QKV} intermediate_dense",
        "out_proj output_dense",
    ),
    "GPT-2": (hf.GPT2LMHeadModel, {}, TEXT, "c_attn c_fc", "c_proj"),
    "BLOOM": (hf.BloomForCausalLM, {}, TEXT, *FUSED),
    "Mamba": (
        hf.MambaForCausalLM,
        {"state_size": 4},
        TEXT,
        "in_proj conv1d dt_proj",
        "x_proj out_proj",
    ),
    "Mixtral": (hf.MixtralForCausalLM, {"num_local_experts": 4}, TEXT, QKV, "o_proj experts"),
}
# These have the hidden units in another dimension than a Linear would.
OWN_DIMS = {"*.experts.gate_up_proj": 1, "*.experts.down_proj": 2, "*.A_log": 0, "*.mixer.D": 0}


def layers(model, names):
    modules = model.named_modules()
    return {
        path: x for path, x in modules if any(fnmatchcase(path, f"*.{n}") for n in names.split())
    }


def megatron(model, by_outputs, by_inputs):
    """Return the dimension along which to split each parameter, by name."""
    dims = {}
    for dim, names in enumerate([by_outputs, by_inputs]):
        for path, layer in layers(model, names).items():
            is_transposed = isinstance(layer, torch.nn.Embedding | hf.pytorch_utils.Conv1D)
            dims |= {f"{path}.weight": dim ^ is_transposed} | ({} if dim else {f"{path}.bias": 0})
    return {
        name: dim
        for name, _ in model.named_parameters()
        for pattern, dim in (dims | OWN_DIMS).items()
        if fnmatchcase(name, pattern)
    }


def step(model, batch):
    torch.manual_seed(1)
    model(**batch).loss.backward()


def recorded(truth, batch, batch_sbp, lay_out):
    everyone = flow.placement.all("cpu")
    model = lay_out(flow.to_global(copy.deepcopy(truth), everyone, flow.sbp.broadcast))
    model.zero_grad()
    batch = {key: flow.tensor(x, placement=everyone, sbp=batch_sbp) for key, x in batch.items()}
    with flow.record(model) as graph, flow.global_mode(everyone):
        step(model, batch)
    for ours, theirs in zip(model.parameters(), truth.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad.numpy(), theirs.grad.numpy(), rtol=2e-3, atol=1e-4)
    return graph


def measure(name):
    """Return the bytes of each scheme over those of its paper, and the operators that fell back."""
    kind, sizes, batch, by_outputs, by_inputs = MODELS[name]
    torch.manual_seed(0)
    truth, outputs = kind(kind.config_class(**SIZES | sizes)), []
    summing = layers(truth, by_inputs).values()
    hooks = [x.register_forward_hook(lambda _, __, y: outputs.append(y.nbytes)) for x in summing]
    step(truth, batch)
    for hook in hooks:
        hook.remove()
    weights = sum(x.nbytes for x in truth.parameters())
    sbp = {key: flow.sbp.split(dim) for key, dim in megatron(truth, by_outputs, by_inputs).items()}
    units = [
        f"{path}.*"
        for path, x in truth.named_modules()
        if isinstance(x, torch.nn.ModuleList) and len(x)
    ]
    schemes = [
        (flow.sbp.split(0), lambda model: model, 2 * weights),
        (flow.sbp.split(0), lambda model: flow.shard(model, units=units), 3 * weights),
        (flow.sbp.broadcast, lambda model: flow.to_global(model, sbp=sbp), 4 * sum(outputs)),
    ]
    ratios, fallbacks = [], set()
    for *scheme, paper in schemes:
        graph = flow.simulate(lambda scheme=scheme: recorded(truth, batch, *scheme), RANKS)[0]
        ratios.append(graph.bytes / (RANKS - 1) / paper)
        fallbacks |= {op.name for op in graph.ops if op.fallback}
    return ratios, sorted(fallbacks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    hf.logging.set_verbosity_error()
    print("model       data  shard  tensor  fallbacks")
    for name in parser.parse_args().names or MODELS:
        ratios, fallbacks = measure(name)
        print(f"{name:9}", *(f"{ratio:6.2f}" for ratio in ratios), "", *fallbacks, flush=True)


if __name__ == "__main__":
    main()
