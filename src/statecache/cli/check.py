from typing import Annotated

import typer

from statecache.cli.options import Call, command
from statecache.cli.terminal import safe_name, say
from statecache.errors import DamagedStoreError
from statecache.progress import counted, human_bytes


@command("store")
def check(
    call: Call,
    deep: Annotated[bool, typer.Option("--deep", help="Read every byte.")] = False,
) -> None:
    """Verify the store, changing nothing. It exits 5 on damage."""
    from statecache.maintain import repair as library

    result = library.check(call.store, call.reporter, deep=deep)
    if result.ok:
        how = "match their checksums" if deep else "are there (--deep reads them)"
        files = f"{counted(result.files, 'file')} of {human_bytes(result.bytes)}"
        call.report(result, lambda _: say(f"ok: the catalog and its {files} {how}"))
        return
    lines = [f"{damage.path} {damage.reason}" for damage in result.damage]
    if not call.json:
        say("\n".join(map(safe_name, lines)))
    raise DamagedStoreError(
        f"{call.store} is damaged in {counted(len(lines), 'place')}: run `statecache repair`",
        result,
    )
