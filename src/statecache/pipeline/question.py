"""What a question may be. Checking it needs nothing that is slow to import."""

from statecache.errors import UsageError

MAX_QUESTION_CHARS = 8000


def check_question(question: str) -> None:
    if not question.strip():
        raise UsageError("the question is empty: ask something")
    if len(question) > MAX_QUESTION_CHARS:
        raise UsageError(
            f"the question has {len(question):,} characters, and the limit is "
            f"{MAX_QUESTION_CHARS:,}: put long text in a file and encode it"
        )
    if question.encode(errors="replace").decode() != question:
        raise UsageError("the question is not valid UTF-8: check the terminal's encoding")
