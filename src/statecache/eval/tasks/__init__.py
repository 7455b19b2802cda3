"""The tasks of `eval`, each imported only when it runs."""

# Name: the module and class that define it, and what it measures.
TASKS = {
    "own": ("own:Own", "right, wrong and declined, on your questions and store"),
    "squad": ("squad:Squad", "answers, with retrieval over all paragraphs"),
    "wikitext": ("wikitext:WikiText", "log-perplexity, by the number of chunks retrieved"),
    "msmarco": ("msmarco:MsMarco", "log-perplexity of an answer, given its passages"),
    "openbookqa": ("science:OpenBookQA", "multiple choice, with retrieved WikiText passages"),
    "attribution": ("squad:Attribution", "how often attribution names the gold chunk"),
    "hellaswag": ("commonsense:HellaSwag", "multiple choice with no context"),
    "winogrande": ("commonsense:WinoGrande", "likewise"),
    "arc": ("science:Arc", "likewise; --set orders=24 lists the options in every order"),
    "commonsenseqa": ("science:CommonsenseQA", "as arc"),
    "piqa": ("commonsense:Piqa", "as arc"),
    "siqa": ("commonsense:Siqa", "as arc"),
    "hotpotqa": ("reading:HotpotQA", "two-hop answers, by the number of documents"),
    "needle": ("wikitext:Needle", "a needle in a haystack, by the number of segments"),
    "quality": ("reading:Quality", "multiple choice on a long text, by segments"),
    "race": ("reading:Race", "likewise, on a short text"),
    "distractors": ("squad:Distractors", "weightings, by distractors and the gold's place"),
    "squadshifts": ("squad:SquadShifts", "the same in another domain"),
    "bfcl": ("bfcl:Bfcl", "picking a tool from its cached definition"),
    "conflict": ("squad:Conflict", "a newer record that contradicts an older"),
}
