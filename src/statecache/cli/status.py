from statecache.cli.options import Call, command
from statecache.cli.terminal import print_table, short_commits
from statecache.corpus.patterns import Rules
from statecache.maintain import status as library
from statecache.progress import human_bytes

HINT = " (run `statecache encode`)"


@command("store")
def status(call: Call) -> None:
    """Show what the store holds, and how it was made."""
    call.show(library.status(call.store, call.reporter), _print_status)


def _as_flags(rules: Rules | None) -> str:
    if not rules:
        return ""
    flags = [f"--include={pattern}" for pattern in rules.include or ()]
    flags += [f"--exclude={pattern}" for pattern in rules.exclude or ()]
    flags += [f"--text-field={rules.text_field}"] if rules.text_field else []
    flags += [f"--encoding={rules.encoding}"] if rules.encoding else []
    return f"  {' '.join(flags)}"


def _codec(status: library.Status) -> str:
    size = f"{human_bytes(status.state_bytes)} for a full chunk"
    if status.codec != "auto":
        return f"{status.codec}; {size}"
    return {
        None: "auto, not calibrated yet",
        "corpus": f"auto, calibrated on this corpus; {size}",
        "model": f"auto, with the model's own calibration; {size}",
        "int8": f"auto, as int8: there was too little text to calibrate on; {size}",
        "unsuited": f"auto, as int8: only Mamba-2 layers are calibrated; {size}",
    }[status.calibration]


def _chunks(status: library.Status) -> str:
    counts = [f"{status.chunks:,} of at most {status.chunk_tokens} tokens"]
    counts += [f"{status.pending:,} pending{HINT}"] if status.pending else []
    counts += [f"{status.capped:,} past the size limit"] if status.capped else []
    return ", ".join(counts)


def _states(status: library.Status) -> str:
    are_shared = status.states < status.chunks - status.pending - status.capped
    stored = f"{status.states:,}{', shared by identical chunks' * are_shared}"
    return f"{stored}; the limit is {human_bytes(status.max_state_bytes)}"


def _disk(sizes: library.Sizes) -> str:
    parts = {"states": sizes.states, "dead": sizes.dead, "index": sizes.index}
    parts["models and the rest"] = sizes.total - sum(parts.values())
    named = (f"{name} {human_bytes(size)}" for name, size in parts.items() if size > 0)
    return f"{human_bytes(sizes.total)}: {', '.join(named)}"


def _print_status(status: library.Status) -> None:
    print_table(
        [
            ("store", f"{status.store} (format {status.format})"),
            ("model", short_commits(status.model)),
            ("embedder", short_commits(status.embedder)),
            *(("source", it + _as_flags(status.rules.get(it))) for it in status.sources),
            *(("left out", f"{path} (by rm)") for path in status.forgotten),
            (
                "documents",
                f"{status.documents:,}, {status.stale:,} stale{HINT * bool(status.stale)}",
            ),
            ("chunks", _chunks(status)),
            ("codec", _codec(status)),
            ("states", _states(status)),
            ("disk", _disk(status.bytes)),
            ("last run", status.last_run or "none has finished"),
        ]
    )
