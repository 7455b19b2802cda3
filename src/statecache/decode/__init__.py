"""From a model that has read the question to an answer: sampling, quoting and confidence."""
