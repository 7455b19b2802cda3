from statecache.cli.options import Call, command
from statecache.cli.terminal import print_table
from statecache.corpus.patterns import Rules
from statecache.pipeline import status as pipeline
from statecache.progress import human_bytes


@command("store")
def status(call: Call) -> None:
    """Show what the store holds, and how it was made."""
    call.show(pipeline.status(call.store, call.reporter), _print_status)


def _as_flags(rules: Rules | None) -> str:
    if not rules:
        return ""
    flags = [f"--include={pattern}" for pattern in rules.include or ()]
    flags += [f"--exclude={pattern}" for pattern in rules.exclude or ()]
    flags += [f"--text-field={rules.text_field}"] if rules.text_field else []
    return f"  {' '.join(flags)}"


def _codec(status: pipeline.Status) -> str:
    size = f"{human_bytes(status.state_bytes)} a state"
    if status.codec != "auto":
        return f"{status.codec}; {size}"
    return {
        None: "auto, not calibrated yet",
        "corpus": f"auto, calibrated on this corpus; {size}",
        "model": f"auto, with the model's own calibration; {size}",
        "int8": f"auto, as int8: there was too little text to calibrate on; {size}",
        "unsuited": f"auto, as int8: only Mamba-2 layers are calibrated; {size}",
    }[status.calibration]


def _print_status(status: pipeline.Status) -> None:
    sizes, hint = status.bytes, " (run `statecache encode`)"
    print_table(
        [
            ("store", f"{status.store} (format {status.format})"),
            ("model", status.model),
            ("embedder", status.embedder),
            *(
                ("source", source + _as_flags(status.rules.get(source)))
                for source in status.sources
            ),
            (
                "documents",
                f"{status.documents:,}, {status.stale:,} stale{hint * bool(status.stale)}",
            ),
            ("chunks", f"{status.chunks:,} of at most {status.chunk_tokens} tokens"),
            ("codec", _codec(status)),
            (
                "states",
                f"{status.states:,} stored, "
                f"{status.pending:,} pending{hint * bool(status.pending)}, "
                f"{status.capped:,} past the limit of {human_bytes(status.max_state_bytes)}",
            ),
            (
                "disk",
                f"{human_bytes(sizes.total)}: states {human_bytes(sizes.states)}, "
                f"dead {human_bytes(sizes.dead)}, index {human_bytes(sizes.index)}",
            ),
            ("last run", status.last_run or "none has finished"),
        ]
    )
