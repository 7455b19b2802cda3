"""statecache against llama.cpp on random weights of one shape, taking turns in one run.

    python scripts/compare_llama_cpp.py [--shape mamba2-130m] [--threads 2] [--rounds 5]

`llama-bench` and `llama-quantize`, from a CPU build, must be on the PATH. llama.cpp is credited
with the better of F32 and Q8_0 in each round.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from statecache.measure.bench import DECODED_TOKENS, write_random_model
from statecache.model.folder import find_model
from statecache.model.weights import Weights

CHUNK_TOKENS, CHUNKS = 256, 5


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


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


def llama_cpp(files: list[Path], threads: int) -> tuple[float, float, float]:
    """Tokens a second reading one chunk and decoding, and milliseconds to read all the chunks."""
    options = ("-p", f"{CHUNK_TOKENS},{CHUNKS * CHUNK_TOKENS}", "-n", DECODED_TOKENS, "-r", 1)
    rates = []
    for file in files:
        tests = json.loads(run("llama-bench", "-m", file, "-t", threads, *options, "-o", "json"))
        rates.append([test["avg_ts"] for test in tests])
    one_chunk, all_chunks, decoding = np.max(rates, axis=0)
    return one_chunk, decoding, 1000 * CHUNKS * CHUNK_TOKENS / all_chunks


def statecache(model: Path, threads: int) -> tuple[float, float, float]:
    options = ("--chunk-tokens", CHUNK_TOKENS, "-k", CHUNKS, "--threads", threads, "--repeats", 1)
    command = (sys.executable, "-m", "statecache", "bench", "--backend", "native", "--json")
    result = json.loads(run(*command, "--model", model, *options))
    samples = (result[k] for k in ("encode_tokens_per_s", "decode_tokens_per_s", "first_token_ms"))
    return tuple(sample["median"] for sample in samples)


def spread(values: np.ndarray, digits: int) -> str:
    median, least, most = statistics.median(values), min(values), max(values)
    return f"{median:,.{digits}f} ({least:,.{digits}f} to {most:,.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="mamba2-130m")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (shutil.which("llama-bench") and shutil.which("llama-quantize")):
        parser.error("put llama.cpp's llama-bench and llama-quantize on the PATH")

    with tempfile.TemporaryDirectory() as scratch:
        model = write_random_model(Path(scratch, "model"), arguments.shape)
        files = [Path(scratch, "f32.gguf"), Path(scratch, "q8_0.gguf")]
        write_gguf(find_model(str(model)).weights, files[0])
        run("llama-quantize", *files, "Q8_0")
        rounds = [
            (statecache(model, arguments.threads), llama_cpp(files, arguments.threads))
            for _ in range(arguments.rounds)
        ]

    ours, theirs = np.transpose(rounds, (1, 2, 0))  # each (measurement, round)
    ratios = [ours[0] / theirs[0], ours[1] / theirs[1], theirs[2] / ours[2]]
    names = ["encode, tokens/s", "decode, tokens/s", f"first token from {CHUNKS} chunks, ms"]
    print("| median (range) | statecache | llama.cpp | times faster |\n|---|---|---|---|")
    for name, a, b, ratio in zip(names, ours, theirs, ratios, strict=True):
        print(f"| {name} | {spread(a, 0)} | {spread(b, 0)} | {spread(ratio, 1)} |")


if __name__ == "__main__":
    main()
