"""Multiple choice with the options in the prompt, in many orders (Set-LLM, arXiv 2505.15433)."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from random import Random

from statecache.query.choose import Chooser, likeliest


def picks_in_orders(
    chooser: Chooser, question: str, options: Sequence[str], most: int
) -> list[str]:
    """In every order, or if there are more than `most`, in so many that are drawn by chance."""
    if math.factorial(len(options)) <= most:
        orders = {*permutations(range(len(options)))}
    else:
        rng, orders = Random(question), set()
        while len(orders) < most:
            orders.add(tuple(rng.sample(range(len(options)), len(options))))
    listed = [[options[at] for at in order] for order in sorted(orders)]
    return [*map(likeliest, listed, chooser.in_orders(question, listed))]


def order_scores(picks: Sequence[str], right: str) -> dict[str, float]:
    """In percent. The options that tie in the vote share its credit."""
    votes = Counter(picks)
    leaders = [option for option, count in votes.items() if count == max(votes.values())]
    return {
        "random_order": 100 * votes[right] / len(picks),
        "adversarial": 100.0 * (votes[right] == len(picks)),
        "majority_vote": 100 * (right in leaders) / len(leaders),
    }
