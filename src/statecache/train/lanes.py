"""What the coordinates of a new model's residual stream stand for."""

from dataclasses import dataclass

# The first coordinates. Those before CONSTANT are a token's shapes (embeddings.SHAPES).
ASKING = 0  # it is a question word
CONSTANT = 6  # the bias that in_proj lacks
RARITY = 7
IN_QUESTION = 8  # 0 until a question opens
FEATURES = 9
OPENING = -1  # and the last: set in the first token of the question's template alone

LEAST_D_MODEL = 32


@dataclass(frozen=True)
class Lanes:
    """Half holds the token, and half is for working: a bag of recent words, then notes."""

    d_model: int

    @property
    def token(self) -> slice:
        return slice(0, self.d_model // 2)

    @property
    def meaning(self) -> slice:
        """The part of the token lane that is no feature."""
        return slice(FEATURES, self.token.stop)

    @property
    def bag(self) -> slice:
        return slice(self.token.stop, self.token.stop + min(self.d_model // 3, width(self.meaning)))

    @property
    def notes(self) -> slice:
        return slice(self.bag.stop, self.d_model)


def width(lane: slice) -> int:
    return int(lane.stop - lane.start)
