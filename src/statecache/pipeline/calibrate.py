"""What the codec `auto` comes to for a store. It is settled once, before the first state."""

from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from statecache.codec.allotment import allot, expected_loss, state_bytes
from statecache.codec.calibration import Calibration
from statecache.codec.packing import pack
from statecache.codec.survey import Survey
from statecache.config import Choices
from statecache.errors import InputError, ModelError, UsageError
from statecache.files import atomic_write, digest
from statecache.model.folder import CALIBRATION_FILE
from statecache.model.state import zero_state
from statecache.pipeline.probes import Surveyor
from statecache.pipeline.reader import Reader
from statecache.pipeline.setup import Setup
from statecache.progress import Reporter, human_bytes
from statecache.store.calibrations import SAMPLE_TEXTS, Origin
from statecache.store.shard_files import size_of
from statecache.store.store import Store

NOTABLE_LOSS = 0.1


class Surveyed(msgspec.Struct):
    path: str
    state_bytes: int  # under the settings in force


def calibrate(setup: Setup, reporter: Reporter) -> Origin:
    """On the corpus if it is large enough; else as the model's own file says; else it is int8."""
    store, reader, settings = setup.store, setup.reader, setup.reader.settings
    sample = store.calibrations.sample()
    origin: Origin = "corpus" if len(sample) == SAMPLE_TEXTS else "model"
    survey = Surveyor(reader, sample).survey(reporter) if origin == "corpus" else _own(reader)
    if survey is None:
        if settings.codec_size is not None:
            reporter.warn(
                f"--codec-size needs {SAMPLE_TEXTS} chunks to calibrate on, so states are int8: "
                "add text, then run `statecache encode --rebuild`"
            )
        store.calibrations.commit("int8", setup.makeup.state_bytes)
        return "int8"
    bits = allot(survey, settings.codec_tolerance, settings.codec_size)
    size, loss = state_bytes(survey, bits), expected_loss(survey, bits)
    one_token = pack(zero_state(reader.model.config, 1)._replace(recurrent=None), "int8")
    size += size_of(one_token) - setup.makeup.token_bytes  # the scales of any keys and values
    store.calibrations.commit(origin, size, Calibration(survey, bits).to_bytes())
    outcome = f"a state takes {human_bytes(size)}, and loses about {loss:.1%}"
    if settings.codec_size is not None and loss > NOTABLE_LOSS:
        reporter.warn(f"{outcome}: for better answers, --rebuild with a larger --codec-size")
    elif origin == "corpus":
        reporter.note(f"calibrated: {outcome}")
    return origin


def drop_if_outgrown(setup: Setup) -> None:
    """For `--rebuild`: the calibration goes, with its states, if a better one can now be had."""
    calibrations = setup.store.calibrations
    with setup.store.transaction():
        is_int8 = (current := calibrations.current()) and current.origin == "int8"
        if calibrations.could_improve() or (is_int8 and _own(setup.reader)):
            calibrations.drop()


def write_own(folder: Path, path: Path, choices: Choices, reporter: Reporter) -> Surveyed:
    """`calibrate`: a model's own file, from the corpus of the store in `folder`."""
    with Store.reading(folder, reporter.warn) as store:
        reader, sample = Setup(store, choices).reader, store.calibrations.sample()
    if not reader.model.config.has_mamba2:
        raise UsageError(f"{reader.model.name} has no Mamba-2 layers: it needs no calibration")
    if len(sample) < SAMPLE_TEXTS:
        raise InputError(
            f"{folder} has {len(sample)} distinct chunks, and calibrating takes {SAMPLE_TEXTS}: "
            "encode more text"
        )
    with atomic_write(path) as file:  # opened first, so that a wrong path fails at once
        survey = Surveyor(reader, sample).survey(reporter)
        file.write(survey.to_bytes(made_for=_identity(reader)))
    bits = allot(survey, reader.settings.codec_tolerance, reader.settings.codec_size)
    return Surveyed(str(path), state_bytes(survey, bits))


def _own(reader: Reader) -> Survey | None:
    """None also if it was made for other weights, or another prefix or separator."""
    if not (path := reader.model.weights.folder / CALIBRATION_FILE).is_file():
        return None
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        is_ours = np.array_equal(arrays.pop("made_for"), _identity(reader))
        return Survey(**arrays) if is_ours else None
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ModelError(
            f"{path} is not a calibration ({error}): delete it, or use --codec int8"
        ) from error


def _identity(reader: Reader) -> np.typing.NDArray[np.uint8]:
    name = digest(reader.model.digest, reader.prompts.prefix, reader.prompts.separator)
    return np.frombuffer(bytes.fromhex(name), np.uint8)
