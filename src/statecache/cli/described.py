"""What each setting does, for the help and for docs/settings.md, whose headings the groups are.

An entry is the name of its value, if that is not a switch or one of a few words, and a description.
"""

GROUPS: dict[str, dict[str, tuple[str | None, str]]] = {
    "What a store is made of": {
        "model": ("NAME", "reader, builtin, HUB_ID[@REVISION] or a folder. A store keeps its own."),
        "embedder": ("NAME", "A Hub id or a folder; none is BM25 alone, and needs no download."),
        "chunk_tokens": ("N", "The most tokens in a chunk; 128 for the builtin model."),
        "codec": (None, "How states are stored; auto calibrates itself."),
        "codec_tolerance": ("SHARE", "How much of what a state tells auto may lose."),
        "codec_size": ("SIZE", "Instead: the most that auto spends on a state, such as 40k."),
        "prefix": ("TEXT", "Read once before every chunk, after the tokenizer's own BOS token."),
        "separator": ("TEXT", "Read after every chunk."),
    },
    "Runs that write": {
        "include": ("GLOB", "Read only what matches; repeatable, and remembered."),
        "exclude": ("GLOB", "Leave out what matches; repeatable, and remembered."),
        "text_field": ("NAME", "The field of a JSON row that holds its text; remembered."),
        "encoding": ("NAME", "Of the files that are not Unicode, such as cp1251; remembered."),
        "max_state_size": (
            "SIZE",
            "The most room for states, such as 20G, or 0 for none; remembered. At first it is "
            "half the free disk.",
        ),
        "max_time": ("TIME", "Stop after, say, 4h, and exit 4; the next run goes on."),
        "wait": ("TIME", "Wait, say, 10m for another writer to finish, before exit 11."),
        "strict": (None, "Exit 3 also for files that an earlier run could not read."),
        "ray": ("ADDRESS", "Spread the work over a Ray cluster: HOST:PORT, or local."),
        "workers": ("N", "The most Ray actors; by default one for each GPU, or else core."),
    },
    "Staying loaded": {
        "server": ("URL", "Ask that `statecache serve`, and load nothing here."),
        "keep_states": ("SIZE", "The most memory for the states used last, such as 2G."),
    },
    "Answering": {
        "k": ("N", "How many chunks to retrieve; the reader has its own default."),
        "retriever": (None, "By words and meaning, or by one alone. With no embedder, by words."),
        "path": ("GLOB", "Only documents whose path matches; * crosses folders."),
        "reranker": ("NAME", "A cross-encoder that rescores the candidates: Hub id or folder."),
        "candidates": ("N", "How many chunks a reranker or a learned weighting picks k from."),
        "compose": (None, "How the chunks' states become one."),
        "weighting": (None, "How much each chunk counts; static and router must be trained."),
        "gamma": ("X", "How sharply the retriever's weighting favours the best score."),
        "normalise": (None, "Bring the states to one norm, head by head, before composing them."),
        "reread": ("N", "Read the best N chunks as text, on top of the others' state."),
        "on_miss": (None, "What to do about a chunk that has no sound state."),
        "template": ("TEXT", "What the model reads after the chunks. It must hold {question}."),
        "decode": (None, "Quote the retrieved text, or generate freely, as chat models do."),
        "temperature": ("T", "Sample the answer; 0 is greedy."),
        "seed": ("N", "Make the sampling repeatable."),
        "echo_penalty": (
            "X",
            "Taken from the log-probability of starting a quotation with a word of the question.",
        ),
        "beam": (
            "N",
            "Search for quotations from this many first tokens, and answer with their consensus. "
            "Sampling does not use it.",
        ),
        "unmix": (
            "X",
            "From 1e-6, the ridge of unmixing; only for a model that was trained so.",
        ),
        "chunk_prior": (
            "X",
            "A quotation's odds are multiplied by its chunk's relevance, to this power. Without a "
            "beam, only the first token heeds it.",
        ),
        "stop": ("TEXT", "Ends an answer, as any control token does."),
        "max_tokens": (
            "N",
            "The most tokens in an answer; 256 for the reader, 128 for chat models.",
        ),
        "confidence_slope": ("X", "The confidence's log-odds are the answer's, times this."),
        "confidence_bias": ("X", "Then this is added to them."),
        "min_confidence": ("P", "Decline below this; 0 always answers. The model sets it."),
    },
    "Choosing": {
        "choice_template": (
            "TEXT",
            "It must hold {question} and {options}, and end in text of its own.",
        ),
        "mask": (None, "Which tokens of the prompt see which."),
        "positions": (None, "How its tokens are numbered."),
    },
    "The machine": {
        "threads": ("N", "The most threads to use; by default, the usable cores."),
        "device": ("DEVICE", "cpu, cuda or cuda:N; by default CUDA where usable."),
        "backend": (None, "Plain torch, the C++ kernels, or Triton kernels on a GPU."),
        "precision": (None, "Of the weights; by default int8 in native, bf16 on a GPU, else fp32."),
    },
}
DESCRIBED = {name: entry for group in GROUPS.values() for name, entry in group.items()}
