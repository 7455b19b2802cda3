"""Taking the crosstalk out of the logits of the tokens that can be quoted.

What a pointer layer recalls is a sum of its chunks' embeddings, Σ s_v·e_v, and a logit is that
sum's product with one of them. Embeddings are not orthogonal, so every token's score s_v leaks into
every other's logit. Given which tokens the chunks hold, ridge regression gives the scores back:

    s = R·(R·G·R + ridge)⁻¹·R·logits

G has the embeddings' products over d_model, and the diagonal R how large each score may be.
"""

from collections.abc import Sequence

from statecache.compose.weights import Array, namespace

# A token's score is a sum over its places, and only one of those is the answer. So it is divided by
# a power of their count, between the sum (0) and the mean (1).
AVERAGING = 0.75
GAIN = 3.0  # the final norm bounds the logits, which a sure choice must be able to exceed
LEAST_MASS = 1e-6  # 0 pads


def token_masses(chunks: Sequence[Sequence[int]], presence: Sequence[float]) -> dict[int, float]:
    """Each token's places, a place counting as much as its chunk is present in the state."""
    masses: dict[int, float] = {}
    for tokens, share in zip(chunks, presence, strict=True):
        for token in tokens:
            masses[token] = masses.get(token, 0.0) + share
    return masses


def spreads(mass: Array) -> Array:
    """R: a token of little mass is expected to add little."""
    xp = namespace(mass)
    return xp.sqrt(mass * xp.clip(mass, max=1))


def scales(mass: Array) -> Array:
    """From s to what decoding takes for logits."""
    return GAIN / namespace(mass).clip(mass, min=LEAST_MASS) ** AVERAGING
