"""The peers, which have no states to start from and must read the chunks."""

import json
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from timing import CHUNK_TOKENS, CHUNKS, Figures, run
from transformers import Mamba2Config, Mamba2ForCausalLM, logging

from statecache.measure.bench import DECODED_TOKENS
from statecache.model.config import to_transformers
from statecache.model.weights import Weights

SLOW_DECODED_TOKENS = 8


class LlamaCpp:
    """Credited, in each figure of each round, with the better of F32 and Q8_0."""

    def __init__(self, weights: Weights, folder: Path, threads: int) -> None:
        self._files, self._threads = [folder / "f32.gguf", folder / "q8_0.gguf"], threads
        write_gguf(weights, self._files[0])
        run("llama-quantize", *self._files, "Q8_0")

    def measure(self) -> Figures:
        sizes = ("-p", f"{CHUNK_TOKENS},{CHUNKS * CHUNK_TOKENS}", "-n", DECODED_TOKENS)
        rates = []
        for file in self._files:
            report = run(
                "llama-bench", "-m", file, "-t", self._threads, *sizes, "-r", 1, "-o", "json"
            )
            rates.append([test["avg_ts"] for test in json.loads(report.stdout)])
        one_chunk, all_chunks, decoding = np.max(rates, axis=0)
        return Figures(one_chunk, decoding, 1000 * CHUNKS * CHUNK_TOKENS / all_chunks)


class Transformers:
    """In fp32, on its plain torch path."""

    def __init__(self, weights: Weights, threads: int) -> None:
        torch.set_num_threads(threads)
        logging.set_verbosity_error()  # it warns that the kernels for a GPU are absent
        self._model = Mamba2ForCausalLM(Mamba2Config(**to_transformers(weights.config))).eval()
        tensors = {name: torch.from_numpy(weights[name]) for name in weights.config.tensor_shapes()}
        self._model.load_state_dict(tensors, strict=False)  # a tied head is not among them
        self._seconds_to_read(2)

    def measure(self) -> Figures:
        _, cache = self._seconds_to_read(2)
        decoding = sum(self._seconds_to_read(1, cache)[0] for _ in range(SLOW_DECODED_TOKENS))
        return Figures(
            CHUNK_TOKENS / self._seconds_to_read(CHUNK_TOKENS)[0],
            SLOW_DECODED_TOKENS / decoding,
            1000 * self._seconds_to_read(CHUNKS * CHUNK_TOKENS)[0],
        )

    @torch.inference_mode()
    def _seconds_to_read(self, tokens: int, cache: object = None) -> tuple[float, object]:
        started = time.perf_counter()
        output = self._model(
            torch.arange(tokens)[None], cache=cache, use_cache=True, logits_to_keep=1
        )
        return time.perf_counter() - started, output.cache


def write_gguf(weights: Weights, path: Path) -> None:
    config, writer = weights.config, gguf.GGUFWriter(path, "mamba2")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(2**20)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(0)
    writer.add_head_count(config.heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_ssm_conv_kernel(config.d_conv)
    writer.add_ssm_inner_size(config.d_inner)
    writer.add_ssm_state_size(config.d_state)
    writer.add_ssm_time_step_rank(config.heads)
    writer.add_ssm_group_count(config.groups)

    writer.add_tensor("token_embd.weight", weights["backbone.embeddings.weight"])
    writer.add_tensor("output_norm.weight", weights["backbone.norm_f.weight"])
    if not config.tied:
        writer.add_tensor("output.weight", weights["lm_head.weight"])
    for index in range(config.layers):
        layer = f"backbone.layers.{index}"
        tensors = {
            "attn_norm.weight": weights[f"{layer}.norm.weight"],
            "ssm_in.weight": weights[f"{layer}.mixer.in_proj.weight"],
            "ssm_conv1d.weight": weights[f"{layer}.mixer.conv1d.weight"][:, 0],
            "ssm_conv1d.bias": weights[f"{layer}.mixer.conv1d.bias"],
            "ssm_dt.bias": weights[f"{layer}.mixer.dt_bias"],
            "ssm_a": -np.exp(weights[f"{layer}.mixer.A_log"])[:, None],
            "ssm_d": weights[f"{layer}.mixer.D"][:, None],
            "ssm_norm.weight": weights[f"{layer}.mixer.norm.weight"].reshape(config.groups, -1),
            "ssm_out.weight": weights[f"{layer}.mixer.out_proj.weight"],
        }
        for name, tensor in tensors.items():
            writer.add_tensor(f"blk.{index}.{name}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
