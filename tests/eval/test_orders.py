"""Multiple choice in every order."""

import numpy as np
import pytest
from support import json_lines, write_files

from statecache.errors import UsageError
from statecache.eval.evaluator import picks_in_orders
from statecache.eval.metrics import order_scores
from statecache.model.folder import find_model


class FirstIsBest:
    def in_orders(self, question, orders):
        self.orders = orders
        return [-np.arange(len(order), dtype=np.float32) for order in orders]


@pytest.mark.parametrize(
    ("picks", "expected"),
    [
        ("aaaa", [100, 100, 100]),
        ("aaab", [75, 0, 100]),
        ("abab", [50, 0, 50]),
        ("abbc", [25, 0, 0]),
    ],
)
def test_the_three_scores(picks, expected):
    assert [*order_scores(picks, "a").values()] == expected


@pytest.mark.parametrize(("most", "count"), [(120, 24), (24, 24), (23, 23)])
def test_every_order_is_tried_unless_there_are_too_many(most, count):
    picks = picks_in_orders(chooser := FirstIsBest(), "Which?", "abcd", most)
    assert len({*map(tuple, chooser.orders)}) == len(picks) == count
    assert picks == [order[0] for order in chooser.orders]


def test_only_the_causal_model_loses_to_an_adversary(evaluate, tiny_llama, tmp_path):
    rows = ({"question": f"Pier {n}?", "choices": [*"abc"], "answer": n % 3} for n in range(30))
    data = write_files(tmp_path, {"set.jsonl": json_lines(*rows)}) / "set.jsonl"
    flags = {"model": str(tiny_llama), "orders": 6, "data": data}
    [as_set], _ = evaluate("siqa", mask="prefix-set", **flags)
    [causal], _ = evaluate("siqa", mask="causal", positions="ordinary", **flags)
    assert len({score.mean for score in as_set.scores.values()}) == 1
    assert causal.scores["adversarial"].mean < causal.scores["random_order"].mean
    assert as_set.chance == pytest.approx(100 / 3)
    assert (as_set.settings["backend"], as_set.settings["precision"]) == ("reference", "fp32")


def test_the_options_in_the_prompt_count_as_read(evaluate, tiny_llama):
    template = "{question}\n{options}Answer:"
    [row], _ = evaluate("arc", model=str(tiny_llama), orders=2, choice_template=template)
    pieces = ["What floats?\n", "- iron\n", "- cork\n", "Answer:"]
    assert row.tokens_read == sum(
        map(len, find_model(str(tiny_llama)).tokenizer.encode_all(pieces))
    )


def test_a_recurrent_model_is_refused(evaluate):
    with pytest.raises(UsageError, match="recurrent layers"):
        evaluate("arc", orders=2)
