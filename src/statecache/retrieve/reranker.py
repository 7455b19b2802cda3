"""A cross-encoder, which reads the question and a chunk together: slow, but the best judge."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Encoding

from statecache.arrays import Floats
from statecache.errors import ModelError
from statecache.retrieve import encoders
from statecache.retrieve.hybrid import Hit, best_first

PAIR_PIECES = 512  # of a longer pair, the longer text loses its end


class Reranker:
    def __init__(self, name: str, threads: int) -> None:
        pinned = encoders.find_encoder(name, "reranker")
        folder = Path(pinned.folder)
        weights = encoders.weights_file(folder, "reranker")
        with encoders.explaining_failure(folder, "reranker"):
            self._tokenizer = encoders.load_tokenizer(folder)
            self._tokenizer.enable_truncation(PAIR_PIECES)
            self._run = (
                _open_torch(folder, threads)
                if weights.name == encoders.TORCH_FILE
                else encoders.open_onnx(weights, pinned.digest, threads, many=True)
            )
            if self._run(self._tokenizer.encode("a", "b")).size != 1:
                raise ModelError(f"{name} gives a pair no single score: use a cross-encoder")

    def rerank(self, question: str, hits: Sequence[Hit]) -> list[Hit]:
        """Best first, with the model's logit as the score."""
        pairs = (self._tokenizer.encode(question, hit.chunk.headed) for hit in hits)
        scores = (self._run(pair).item() for pair in pairs)
        return best_first(hit._replace(score=s) for hit, s in zip(hits, scores, strict=True))


def _open_torch(folder: Path, threads: int) -> encoders.Run:
    import torch
    from transformers import AutoModelForSequenceClassification, logging

    torch.set_num_threads(threads)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = AutoModelForSequenceClassification.from_pretrained(folder, local_files_only=True)

    @torch.inference_mode()
    def run(encoding: Encoding) -> Floats:
        given = {name: torch.from_numpy(ids) for name, ids in encoders.inputs(encoding).items()}
        return model(**given).logits[0].float().numpy()

    return run
