"""Sentence embeddings: through onnxruntime, or sentence-transformers if there is no ONNX file."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Encoding

from statecache.arrays import Floats
from statecache.retrieve import encoders
from statecache.store.makeup import Pinned

WINDOW_PIECES = 256  # what MiniLM was trained on; its tokenizer.json wrongly says 128
WINDOW_OVERLAP = 32


def find_embedder(name: str) -> Pinned:
    return encoders.find_encoder(name, "embedder")


class Embedder:
    def __init__(self, pinned: Pinned, threads: int, *, bulk: bool) -> None:
        """`bulk` trades a slower start for faster embedding."""
        folder = Path(pinned.folder)
        weights = encoders.weights_file(folder, "embedder")
        with encoders.explaining_failure(folder, "embedder"):
            self._tokenizer = encoders.load_tokenizer(folder)
            self._tokenizer.enable_truncation(WINDOW_PIECES, stride=WINDOW_OVERLAP)
            self._pooled = _pooled_tokens(folder / encoders.POOLING_FILE)
            self._run = (
                _open_torch(folder, threads)
                if weights.name == encoders.TORCH_FILE
                else encoders.open_onnx(weights, pinned.digest, threads, bulk)
            )
            self.dimensions: int = self.embed("a").shape[1]  # also proves it, and warms it

    def embed(self, text: str) -> Floats:
        """Unit vectors, (windows, dimensions): as many as it takes to cover all of `text`."""
        first = self._tokenizer.encode(text)
        outputs = (self._run(window) for window in (first, *first.overflowing))
        # Some models pool by themselves, and so give one vector.
        vectors = np.stack([np.atleast_2d(output)[self._pooled].mean(0) for output in outputs])
        unit: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return unit.astype(np.float32)


def _pooled_tokens(path: Path) -> slice:
    """Those whose vectors are averaged."""
    pooling = json.loads(path.read_bytes()) if path.is_file() else {}
    for mode, flag, tokens in (
        ("cls", "pooling_mode_cls_token", slice(1)),
        ("lasttoken", "pooling_mode_lasttoken", slice(-1, None)),
    ):
        if pooling.get(flag) or pooling.get("pooling_mode") == mode:
            return tokens
    return slice(None)


def _open_torch(folder: Path, threads: int) -> encoders.Run:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(folder), device="cpu", local_files_only=True).eval()

    @torch.inference_mode()
    def run(encoding: Encoding) -> Floats:
        pieces = torch.tensor([encoding.ids])
        features = model({"input_ids": pieces, "attention_mask": torch.ones_like(pieces)})
        return np.asarray(features["sentence_embedding"][0], np.float32)

    return run
