"""Calibrating the codec `auto` for a store. It happens once, before the first state is made."""

from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from statecache.codec.calibration import Calibration
from statecache.codec.packing import pack
from statecache.codec.profile import Profile, allocate_bits, expected_loss, state_bytes
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.errors import InputError, ModelError, UsageError
from statecache.files import atomic_write, digest
from statecache.ingest.probes import Profiler
from statecache.model.folder import CALIBRATION_FILE
from statecache.model.state import zero_state
from statecache.progress import Reporter, human_bytes
from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.calibrations import SAMPLE_TEXTS, CalibrationOrigin
from statecache.store.shard_files import size_of
from statecache.store.store import Store

NOTABLE_LOSS = 0.1


class CalibrationFile(msgspec.Struct):
    path: str
    state_bytes: int  # under the settings in force


def calibrate(session: Session, reporter: Reporter) -> CalibrationOrigin:
    """Use the corpus if it is large enough, else the model's calibration file, else int8."""
    store, encoder, settings = session.store, session.encoder, session.encoder.settings
    sample = store.calibrations.sample()
    origin: CalibrationOrigin = "corpus" if len(sample) == SAMPLE_TEXTS else "model"
    profile = (
        Profiler(encoder, sample).profile(reporter)
        if origin == "corpus"
        else _model_profile(encoder)
    )
    if profile is None:
        if settings.codec_size is not None:
            reporter.warn(
                f"--codec-size needs {SAMPLE_TEXTS} chunks to calibrate on, so states are int8: "
                "add text, then run `statecache encode --rebuild`"
            )
        store.calibrations.commit("int8", session.config.state_bytes)
        return "int8"
    bits = allocate_bits(profile, settings.codec_tolerance, settings.codec_size)
    size, loss = state_bytes(profile, bits), expected_loss(profile, bits)
    one_token = pack(zero_state(encoder.model.config, 1)._replace(recurrent=None), "int8")
    size += size_of(one_token) - session.config.token_bytes  # the scales of any keys and values
    store.calibrations.commit(origin, size, Calibration(profile, bits).to_bytes())
    outcome = f"a state takes {human_bytes(size)}, and loses about {loss:.1%}"
    if settings.codec_size is not None and loss > NOTABLE_LOSS:
        reporter.warn(f"{outcome}: for better answers, --rebuild with a larger --codec-size")
    elif origin == "corpus":
        reporter.note(f"calibrated: {outcome}")
    return origin


def drop_if_outgrown(session: Session) -> None:
    """For `--rebuild`: drop the calibration and its states, if a better one is now possible."""
    calibrations = session.store.calibrations
    with session.store.transaction():
        is_int8 = (current := calibrations.current()) and current.origin == "int8"
        if calibrations.could_improve() or (is_int8 and _model_profile(session.encoder)):
            calibrations.drop()


def write_calibration(
    folder: Path, path: Path, overrides: Overrides, reporter: Reporter
) -> CalibrationFile:
    """The command `calibrate`: profile the model on the store in `folder`, and save that."""
    with Store.reading(folder, reporter.warn) as store:
        encoder, sample = Session(store, overrides).encoder, store.calibrations.sample()
    if not encoder.model.config.has_mamba2:
        raise UsageError(f"{encoder.model.name} has no Mamba-2 layers: it needs no calibration")
    if len(sample) < SAMPLE_TEXTS:
        raise InputError(
            f"{folder} has {len(sample)} distinct chunks, and calibrating takes {SAMPLE_TEXTS}: "
            "encode more text"
        )
    with atomic_write(path) as file:  # opened first, so that a wrong path fails at once
        profile = Profiler(encoder, sample).profile(reporter)
        file.write(profile.to_bytes(made_for=_identity(encoder)))
    bits = allocate_bits(profile, encoder.settings.codec_tolerance, encoder.settings.codec_size)
    return CalibrationFile(str(path), state_bytes(profile, bits))


def _model_profile(encoder: ChunkEncoder) -> Profile | None:
    """From the model's file. None if there is none for these weights, prefix and separator."""
    if not (path := encoder.model.weights.folder / CALIBRATION_FILE).is_file():
        return None
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        is_ours = np.array_equal(arrays.pop("made_for"), _identity(encoder))
        return Profile.from_arrays(arrays) if is_ours else None
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ModelError(
            f"{path} is not a calibration ({error}): delete it, or use --codec int8"
        ) from error


def _identity(encoder: ChunkEncoder) -> np.typing.NDArray[np.uint8]:
    name = digest(encoder.model.digest, encoder.prompts.prefix, encoder.prompts.separator)
    return np.frombuffer(bytes.fromhex(name), np.uint8)
