"""Calibrating the codec `auto` for a store. It happens once, before the first state is made."""

import math
from collections.abc import Sequence
from pathlib import Path

import msgspec

from statecache.codec.auto import Auto, Profiles, why_unsuited
from statecache.codec.calibration import Calibration
from statecache.codec.kv import KVCodec
from statecache.codec.profile import allocate_bits, expected_loss
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.errors import InputError, UsageError
from statecache.files import atomic_write
from statecache.ingest.kv_probes import SAMPLE_CHUNKS, profile_kv
from statecache.ingest.probes import Profiler
from statecache.model.folder import Model
from statecache.progress import Reporter, human_bytes
from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.calibrations import SAMPLE_TEXTS, CalibrationOrigin
from statecache.store.config import StateSize
from statecache.store.store import Store

NOTABLE_LOSS = 0.1


class CalibrationFile(msgspec.Struct):
    path: str
    state_bytes: int  # under the settings in force


def can_probe(session: Session) -> bool:
    """Whether the store has text enough to calibrate on. No other way takes any time."""
    return len(session.store.calibrations.sample()) >= _texts_needed(session.encoder.model)


def calibrate(session: Session, reporter: Reporter) -> None:
    """Use the corpus if it is large enough, else the model's calibration file, else int8."""
    store, encoder, settings = session.store, session.encoder, session.encoder.settings
    origin: CalibrationOrigin = "corpus" if can_probe(session) else "model"
    profiles = (
        _profiles(encoder, store.calibrations.sample(), reporter)
        if origin == "corpus"
        else Profiles.of_model(encoder.model, encoder.prompts)
    )
    if not any(profiles):
        if settings.codec_size is not None:
            reporter.warn(
                f"--codec-size needs {_texts_needed(encoder.model)} chunks to calibrate on, so "
                "states are int8: add text, then run `statecache encode --rebuild`"
            )
        store.calibrations.commit("int8", session.config.state_size)
        return
    auto, size, loss = _allocate(encoder, profiles)
    store.calibrations.commit(origin, size, auto.to_bytes())
    full = human_bytes(size.of(1, settings.chunk_tokens))
    outcome = f"a state takes {full}, and loses about {loss:.1%}"
    if settings.codec_size is not None and loss > NOTABLE_LOSS:
        reporter.warn(f"{outcome}: for better answers, --rebuild with a larger --codec-size")
    elif origin == "corpus":
        reporter.note(f"calibrated: {outcome}")


def drop_if_outgrown(session: Session) -> None:
    """For `--rebuild`: drop the calibration and its states, if a better one is now possible."""
    calibrations, model = session.store.calibrations, session.encoder.model
    has_text = can_probe(session)
    with session.store.transaction():
        if not (current := calibrations.current()):
            return
        is_int8 = current.origin == "int8" and any(
            Profiles.of_model(model, session.encoder.prompts)
        )
        if is_int8 or (has_text and (current.origin != "corpus" or calibrations.could_improve())):
            calibrations.drop()


def write_calibration(
    folder: Path, path: Path, overrides: Overrides, reporter: Reporter
) -> CalibrationFile:
    """The command `calibrate`: profile the model on the store in `folder`, and save that."""
    with Store.reading(folder, reporter.warn) as store:
        encoder, sample = Session(store, overrides).encoder, store.calibrations.sample()
    model = encoder.model
    if model.reader:
        raise UsageError(f"{model.name} needs no calibration: `train` calibrates a reader")
    if lack := why_unsuited(model, encoder.prompts):
        raise UsageError(f"{model.name} needs no calibration: it has {lack}")
    if len(sample) < (needed := _texts_needed(model)):
        raise InputError(
            f"{folder} has {len(sample)} distinct chunks, and calibrating takes {needed}: "
            "encode more text"
        )
    with atomic_write(path) as file:  # opened first, so that a wrong path fails at once
        profiles = _profiles(encoder, sample, reporter)
        file.write(profiles.to_bytes(model, encoder.prompts))
    size = _allocate(encoder, profiles)[1]
    return CalibrationFile(str(path), size.of(1, encoder.settings.chunk_tokens))


def _texts_needed(model: Model) -> float:
    """A reader has been trained under its own calibration, so no corpus replaces that."""
    return math.inf if model.reader else SAMPLE_TEXTS if model.config.has_mamba2 else SAMPLE_CHUNKS


def _profiles(encoder: ChunkEncoder, sample: Sequence[str], reporter: Reporter) -> Profiles:
    config = encoder.model.config
    return Profiles(
        Profiler(encoder, sample).profile(reporter) if config.has_mamba2 else None,
        profile_kv(encoder, sample, reporter) if config.attention else None,
    )


def _allocate(encoder: ChunkEncoder, profiles: Profiles) -> tuple[Auto, StateSize, float]:
    """With the most that a state takes, and the share that it is expected to lose.

    Each kind of memory has the tolerance to itself. `codec_size` is for a Mamba-2 state if there is
    one, and else for all that a full chunk takes.
    """
    config, settings, auto, loss = encoder.model.config, encoder.settings, Auto(), 0.0
    tolerance, max_bytes, tokens = (
        settings.codec_tolerance,
        settings.codec_size,
        settings.chunk_tokens,
    )
    if recurrent := profiles.recurrent:
        bits = allocate_bits(recurrent, tolerance, max_bytes)
        auto, loss = Auto(Calibration(recurrent, bits)), expected_loss(recurrent, bits)
    if kv := profiles.kv:
        if recurrent or max_bytes is None:
            codec = KVCodec.allocated(kv, tolerance)
        else:
            besides = Auto(kv=KVCodec.allocated(kv, 0, 0)).packed_bytes(config).fixed
            codec = KVCodec.allocated(kv, 0, max_bytes - besides, tokens)
        auto, loss = auto._replace(kv=codec), loss + codec.expected_loss()
    return auto, auto.packed_bytes(config), loss
