"""What the codec `auto` comes to for a store. It is settled once, before the first state."""

from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from statecache.codec.calibration import Calibration
from statecache.codec.packing import pack
from statecache.codec.survey import Survey, allot, expected_loss, state_bytes
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.errors import InputError, ModelError, UsageError
from statecache.files import atomic_write, digest
from statecache.ingest.probes import Surveyor
from statecache.model.folder import CALIBRATION_FILE
from statecache.model.state import zero_state
from statecache.progress import Reporter, human_bytes
from statecache.session import Session
from statecache.settings.overrides import Overrides
from statecache.store.calibrations import SAMPLE_TEXTS, Origin
from statecache.store.shard_files import size_of
from statecache.store.store import Store

NOTABLE_LOSS = 0.1


class Surveyed(msgspec.Struct):
    path: str
    state_bytes: int  # under the settings in force


def calibrate(session: Session, reporter: Reporter) -> Origin:
    """On the corpus if it is large enough; else as the model's own file says; else it is int8."""
    store, encoder, settings = session.store, session.encoder, session.encoder.settings
    sample = store.calibrations.sample()
    origin: Origin = "corpus" if len(sample) == SAMPLE_TEXTS else "model"
    survey = Surveyor(encoder, sample).survey(reporter) if origin == "corpus" else _own(encoder)
    if survey is None:
        if settings.codec_size is not None:
            reporter.warn(
                f"--codec-size needs {SAMPLE_TEXTS} chunks to calibrate on, so states are int8: "
                "add text, then run `statecache encode --rebuild`"
            )
        store.calibrations.commit("int8", session.config.state_bytes)
        return "int8"
    bits = allot(survey, settings.codec_tolerance, settings.codec_size)
    size, loss = state_bytes(survey, bits), expected_loss(survey, bits)
    one_token = pack(zero_state(encoder.model.config, 1)._replace(recurrent=None), "int8")
    size += size_of(one_token) - session.config.token_bytes  # the scales of any keys and values
    store.calibrations.commit(origin, size, Calibration(survey, bits).to_bytes())
    outcome = f"a state takes {human_bytes(size)}, and loses about {loss:.1%}"
    if settings.codec_size is not None and loss > NOTABLE_LOSS:
        reporter.warn(f"{outcome}: for better answers, --rebuild with a larger --codec-size")
    elif origin == "corpus":
        reporter.note(f"calibrated: {outcome}")
    return origin


def drop_if_outgrown(session: Session) -> None:
    """For `--rebuild`: the calibration goes, with its states, if a better one can now be had."""
    calibrations = session.store.calibrations
    with session.store.transaction():
        is_int8 = (current := calibrations.current()) and current.origin == "int8"
        if calibrations.could_improve() or (is_int8 and _own(session.encoder)):
            calibrations.drop()


def write_own(folder: Path, path: Path, overrides: Overrides, reporter: Reporter) -> Surveyed:
    """`calibrate`: a model's own file, from the corpus of the store in `folder`."""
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
        survey = Surveyor(encoder, sample).survey(reporter)
        file.write(survey.to_bytes(made_for=_identity(encoder)))
    bits = allot(survey, encoder.settings.codec_tolerance, encoder.settings.codec_size)
    return Surveyed(str(path), state_bytes(survey, bits))


def _own(encoder: ChunkEncoder) -> Survey | None:
    """None also if it was made for other weights, or another prefix or separator."""
    if not (path := encoder.model.weights.folder / CALIBRATION_FILE).is_file():
        return None
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        is_ours = np.array_equal(arrays.pop("made_for"), _identity(encoder))
        return Survey(**arrays) if is_ours else None
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ModelError(
            f"{path} is not a calibration ({error}): delete it, or use --codec int8"
        ) from error


def _identity(encoder: ChunkEncoder) -> np.typing.NDArray[np.uint8]:
    name = digest(encoder.model.digest, encoder.prompts.prefix, encoder.prompts.separator)
    return np.frombuffer(bytes.fromhex(name), np.uint8)
