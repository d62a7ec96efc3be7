"""Pictures and sound, from a file's bytes to what a model's processor takes."""

import io
import warnings
from typing import Any

import numpy as np

from hetero.errors import ModuleError, import_extra

MOST_PIXELS = 90_000_000
MOST_ASPECT = 200  # a processor that scales the short side up would make a thinner one huge
MOST_SOUND_SECONDS = 3600
MOST_SAMPLES = 1 << 28  # over all channels

# Not all that Pillow has: some of its readers start other programs.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def read_picture(content: bytes) -> Any:
    """In RGB, and turned as its EXIF says. Like transformers' `load_image`, it drops an alpha."""
    images = import_extra("PIL.Image", "hf", "a picture")
    operations = import_extra("PIL.ImageOps", "hf", "a picture")
    too_large = f"is a picture of over {MOST_PIXELS:,} pixels, which is the limit; scale it down"
    try:
        with warnings.catch_warnings(action="ignore", category=images.DecompressionBombWarning):
            picture = images.open(io.BytesIO(content), formats=_PICTURE_FORMATS)
            if picture.width * picture.height > MOST_PIXELS:
                raise ModuleError(too_large)
            if max(picture.size) > MOST_ASPECT * min(picture.size):
                raise ModuleError(
                    f"is a picture of {picture.width} × {picture.height}, with one side over "
                    f"{MOST_ASPECT} times the other; crop it"
                )
            operations.exif_transpose(picture, in_place=True)
            if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                picture = images.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture if picture.mode == "RGB" else picture.convert("RGB")
    except images.DecompressionBombError:
        raise ModuleError(too_large) from None
    except images.UnidentifiedImageError:
        raise ModuleError(f"is not a picture; use one of {', '.join(_PICTURE_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ModuleError(f"is a damaged picture ({error}); save it again") from None


def read_sound(content: bytes, rate: int, most_seconds: float = MOST_SOUND_SECONDS) -> np.ndarray:
    """Mono, as the mean of its channels, at this many samples a second."""
    soundfile, soxr = (import_extra(each, "hf", "sound") for each in ("soundfile", "soxr"))
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            seconds, own_rate = file.frames / file.samplerate, file.samplerate
            if seconds > most_seconds:
                raise ModuleError(
                    f"lasts {seconds:,.1f} s, and the limit for this model is {most_seconds:,g} s; "
                    "cut it into shorter clips"
                )
            if file.frames * file.channels > MOST_SAMPLES:
                raise ModuleError(f"has over {MOST_SAMPLES:,} samples, which is the limit; cut it")
            samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise ModuleError(
            f"is not sound that can be read ({error.error_string}); use WAV, FLAC, Ogg or MP3"
        ) from None
    if not len(samples):
        raise ModuleError("holds no sound; record it again")
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)
