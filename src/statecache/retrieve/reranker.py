"""A cross-encoder, which reads the question and a chunk together: slow, but the most accurate."""

from collections.abc import Sequence
from pathlib import Path

from statecache.arrays import Floats
from statecache.errors import ModelError
from statecache.retrieve import encoders
from statecache.retrieve.hybrid import Hit, best_first

MAX_PAIR_TOKENS = 512  # of a longer pair, the longer text loses its end


class Reranker:
    def __init__(self, name: str, threads: int) -> None:
        pinned = encoders.find_encoder(name, "reranker", follow=False)
        folder = Path(pinned.folder)
        weights = encoders.weights_file(folder, "reranker")
        with encoders.as_model_error(folder, "reranker"):
            self._tokenizer = encoders.load_tokenizer(folder)
            max_tokens = encoders.positions(folder).max_tokens or MAX_PAIR_TOKENS
            self._tokenizer.enable_truncation(min(max_tokens, MAX_PAIR_TOKENS))
            self._run = (
                _open_torch(folder, threads)
                if weights.name == encoders.TORCH_FILE
                else encoders.open_onnx(pinned, "reranker", threads, bulk=True)
            )
            if self._logits("a", "b").size != 1:
                raise ModelError(f"{name} gives a pair no single score: use a cross-encoder")

    def rerank(self, question: str, hits: Sequence[Hit]) -> list[Hit]:
        """Best first, with the model's logit as the score."""
        scores = (self._logits(question, hit.chunk.full_text).item() for hit in hits)
        return best_first(hit._replace(score=s) for hit, s in zip(hits, scores, strict=True))

    def _logits(self, question: str, text: str) -> Floats:
        return self._run(encoders.inputs(self._tokenizer.encode(question, text)))


def _open_torch(folder: Path, threads: int) -> encoders.Run:
    import torch
    from transformers import AutoModelForSequenceClassification, logging

    torch.set_num_threads(threads)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = AutoModelForSequenceClassification.from_pretrained(folder, local_files_only=True)

    @torch.inference_mode()
    def run(inputs: encoders.Inputs) -> Floats:
        given = {name: torch.from_numpy(ids) for name, ids in inputs.items()}
        return model(**given).logits[0].float().numpy()

    return run
