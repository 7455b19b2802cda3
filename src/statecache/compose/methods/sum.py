"""The sum of the states, which document souping compares its mean with."""

from statecache.compose.methods import Method
from statecache.compose.weights import namespace, with_relevance

METHOD = Method(with_relevance(lambda a: namespace(a).ones_like(a)))
