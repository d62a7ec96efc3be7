"""Pictures and sound, from a file's bytes to what a model's processor takes."""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Generator, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from hetero.errors import ModuleError, import_extra

MOST_PIXELS = 90_000_000
MOST_ASPECT = 200  # a processor that scales the short side up would make a thinner one huge
MOST_SOUND_SECONDS = 3600
MOST_SAMPLES = 1 << 28  # over all channels

# Not all that Pillow has: some of its readers start other programs.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_DARKEST_WHITE = 16  # of 255: the most that 12 bits reach in a picture of 16
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a TIFF's tag, and one of its values

_SOUND_PACKAGES = ("av", "soundfile", "soxr")
_SECONDS_COUNTED_PAST_LIMIT = 60  # so that the error can give the length
_BLOCK_FRAMES = 1 << 16
_OGG_FIRST_PAGE = b"OggS\0\2"
# What phones and browsers record, and libsndfile cannot read: FFmpeg's names, by how files begin.
_CONTAINERS = {
    "mp4": rb"....ftyp",
    "matroska": rb"\x1aE\xdf\xa3",
    "ogg": rb"OggS.{24}\x7fFLAC",
    "mpeg": rb"\0\0\x01\xba",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
}
_TAGS = (b"ID3", b"TAG", b"APET")

_Block = tuple[int, np.ndarray]
"""A rate, and samples: a row for each moment, and a column for each channel unless it is mono."""


def read_picture(content: bytes) -> Any:
    """As a viewer shows it on a white page, in 8-bit sRGB."""
    images = import_extra("PIL.Image", "hf", "a picture")
    from PIL import ImageOps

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
            # Pillow gives 16-bit colour in 8 bits, so only its decoder's arguments tell.
            is_deep = any(re.search(";16[BLN]|65535", str(tile.args)) for tile in picture.tile)
            ImageOps.exif_transpose(picture, in_place=True)
            if picture.mode.startswith(("I", "F")):
                picture = _in_eight_bits(picture)
            elif is_deep:
                _refuse_dark(np.asarray(picture.convert("RGB")).max())
            return _on_white(picture) if picture.has_transparency_data else _in_srgb(picture)
    except images.DecompressionBombError:
        raise ModuleError(too_large) from None
    except images.UnidentifiedImageError:
        raise ModuleError(f"is not a picture; use one of {', '.join(_PICTURE_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ModuleError(f"is a damaged picture ({error}); save it again") from None


def _in_eight_bits(picture: Any) -> Any:
    """A grey one of 16 bits, or of floats from 0 to 1. Pillow's `convert` would clip it."""
    from PIL import Image

    values, white = np.asarray(picture), 1 if picture.mode == "F" else 65535
    is_tiff = picture.format == "TIFF"
    if (is_tiff and picture.mode == "I") or not 0 <= values.min() <= values.max() <= white:
        raise ModuleError(
            f"is a picture of values from {values.min():g} to {values.max():g}, in a type that "
            "does not say which is white; scale it to 8 bits"
        )
    shades = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if values.any():
        _refuse_dark(shades.max())
    if is_tiff and picture.tag_v2.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        shades = 255 - shades
    if "transparency" in picture.info:
        shades[values == picture.info["transparency"]] = 255
    return Image.fromarray(shades)


def _refuse_dark(brightest: int) -> None:
    if brightest <= _DARKEST_WHITE:
        raise ModuleError(
            "is a picture of more than 8 bits that uses so little of its range that it would "
            "reach the model black; scale it to 8 bits"
        )


def _on_white(picture: Any) -> Any:
    from PIL import Image

    layer = picture.convert("RGBA")
    alpha, page = layer.getchannel("A"), Image.new("RGB", picture.size, "white")
    page.paste(_in_srgb(layer), mask=alpha)
    if len(set(alpha.getextrema())) > 1 and page.getextrema() == ((255, 255),) * 3:
        raise ModuleError(
            "is a white drawing on a clear ground, which would reach the model blank; put it on "
            "a ground of another colour"
        )
    return page


def _in_srgb(picture: Any) -> Any:
    from PIL import ImageCms

    if embedded := picture.info.get("icc_profile"):
        with contextlib.suppress(OSError, ImageCms.PyCMSError):  # a viewer ignores a bad one too
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            if "sRGB" not in ImageCms.getProfileDescription(profile):
                mode = {"GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space, "RGB")
                srgb = ImageCms.createProfile("sRGB")
                if mode == "RGB" or picture.mode != "RGB":
                    return ImageCms.profileToProfile(
                        picture.convert(mode), profile, srgb, outputMode="RGB"
                    )
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def read_sound(content: bytes, rate: int, most_seconds: float = MOST_SOUND_SECONDS) -> np.ndarray:
    """Mono, as the mean of its channels, at this many samples a second."""
    av, soundfile, soxr = (import_extra(name, "hf", "sound") for name in _SOUND_PACKAGES)
    try:
        with contextlib.closing(_decoded(content)) as decoded:
            blocks = list(_within_limits(decoded, most_seconds))
    except (soundfile.LibsndfileError, av.FFmpegError) as error:
        cause = getattr(error, "error_string", None) or error.strerror
        raise ModuleError(
            f"is not sound that can be read ({cause}); send a whole, undamaged file of WAV, FLAC, "
            "Ogg, MP3, MPEG, AAC, M4A or WebM"
        ) from None
    parts = []
    for own_rate, run in groupby(blocks, itemgetter(0)):  # joined files may differ in it
        samples = np.concatenate([block for _, block in run])
        parts.append(samples if own_rate == rate else soxr.resample(samples, own_rate, rate))
    if not sum(map(len, parts)):
        raise ModuleError("holds no sound; record it again")
    sound = np.concatenate(parts)
    if not np.isfinite(sound).all():
        raise ModuleError("holds samples that are not finite; record it again")
    return sound


def _within_limits(blocks: Iterator[_Block], most_seconds: float) -> Iterator[_Block]:
    """In mono. The limits count what is decoded, since a header may say anything."""
    seconds, count = 0.0, 0
    for rate, block in blocks:
        seconds, count = seconds + len(block) / rate, count + block.size
        if seconds > most_seconds + _SECONDS_COUNTED_PAST_LIMIT:
            raise _too_long(f"at least {seconds:,.0f}", most_seconds)
        if count > MOST_SAMPLES:
            raise ModuleError(f"has over {MOST_SAMPLES:,} samples, which is the limit; cut it")
        yield rate, block.mean(axis=1)
    if round(seconds, 6) > most_seconds:
        raise _too_long(f"{seconds:,.1f}", most_seconds)


def _too_long(seconds: str, most_seconds: float) -> ModuleError:
    return ModuleError(
        f"lasts {seconds} s, and the limit for this model is {most_seconds:,g} s; cut it into "
        "shorter clips"
    )


def _decoded(content: bytes) -> Generator[_Block, None, None]:
    """libsndfile is exact to the sample, but stops at the length that it reads or guesses."""
    import soundfile

    for container, start in _CONTAINERS.items():
        if re.match(start, content, re.DOTALL):
            yield from _to_the_end(content, container)
            return
    with soundfile.SoundFile(io.BytesIO(content)) as file:
        is_chained = file.format == "OGG" and content.count(_OGG_FIRST_PAGE) > 1
        if file.format in ("MP3", "FLAC") or is_chained:
            yield from _to_the_end(content, file.format.lower())
        elif file.format in ("WAV", "WAVEX") and _outlasts_wav_header(content):
            yield from _to_the_end(content, "wav", ignore_length="1")
        else:
            while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                yield file.samplerate, block


def _outlasts_wav_header(content: bytes) -> bool:
    """A recorder that was cut off, or wrote to a pipe, leaves a length that is too small."""
    place = 12
    while content.startswith(b"RIFF") and place + 8 < len(content):
        name, size = struct.unpack_from("<4sI", content, place)
        if not re.fullmatch(rb"[\w ]{4}", name) or name == b"RIFF" or size > len(content):
            return name != b"data" and not name.startswith(_TAGS)
        place += 8 + size
        place += content[place : place + 1] == b"\0" and size % 2  # some writers do not pad
    return False


def _to_the_end(content: bytes, container: str, **options: str) -> Iterator[_Block]:
    """By FFmpeg, which is told the container: others that it knows can name files and URLs."""
    import av

    file = av.open(io.BytesIO(content), "r", container, options, metadata_errors="ignore")
    with file:
        end = None
        for packet in file.demux(audio=0) if file.streams.audio else ():
            if container == "mp3" and bytes(packet).startswith(_TAGS):  # between joined files
                continue
            for frame in packet.decode():
                if container == "flac" and frame.pts is not None:
                    if end is not None and frame.pts > end:
                        raise ModuleError("is a FLAC file with a damaged part; save it again")
                    end = frame.pts + frame.samples
                yield frame.sample_rate, _samples_of(frame)


def _samples_of(frame: Any) -> np.ndarray:
    values = frame.to_ndarray()
    block = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    full_scale = 1 if values.dtype.kind == "f" else 2 ** (frame.format.bits - 1)
    return block.astype(np.float32) / full_scale - (values.dtype.kind == "u")
