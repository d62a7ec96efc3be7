import io

import numpy as np
import pytest
import soundfile
from PIL import Image

from hetero.errors import ModuleError
from hetero.modules.media import read_picture, read_sound


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def recorded(samples, rate, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind)
    return file.getvalue()


GREY = Image.fromarray(np.tile(np.arange(0, 240, 10, dtype=np.uint8), (16, 1)))
TURNED = Image.Exif()
TURNED[0x0112] = 6


@pytest.mark.parametrize(
    "content",
    [
        *(saved(GREY.convert(mode)) for mode in ("L", "LA", "P", "RGBA")),
        saved(GREY.convert("CMYK"), "JPEG", quality=98),
        saved(GREY.rotate(90, expand=True), "JPEG", quality=98, exif=TURNED),
        saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)),
        saved(GREY, "WEBP", lossless=True),
    ],
    ids=["grey", "grey and alpha", "palette", "alpha", "CMYK", "turned", "16 bits", "WebP"],
)
def test_any_picture_comes_out_upright_and_in_rgb(content):
    found = np.asarray(read_picture(content))
    np.testing.assert_allclose(found.astype(int), np.asarray(GREY.convert("RGB")), atol=3)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "not a picture"),
        (lambda: saved(GREY, "EPS"), "not a picture"),
        (lambda: saved(Image.effect_noise((64, 64), 9), "JPEG")[:900], "damaged"),
        (lambda: saved(Image.new("1", (10_000, 10_000))), "over 90,000,000 pixels"),
        (lambda: saved(Image.new("1", (20_000, 10_000))), "over 90,000,000 pixels"),
        (lambda: saved(Image.new("1", (1, 60_000))), "200 times the other"),
    ],
)
def test_a_bad_picture_is_refused(content, words):
    with pytest.raises(ModuleError, match=words):
        read_picture(content())


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2


@pytest.mark.parametrize(("rate", "kind"), [(8000, "WAV"), (16000, "FLAC"), (44100, "WAV")])
def test_sound_comes_out_in_mono_at_the_models_rate(rate, kind):
    stereo = np.stack([tone(rate) * 1.5, tone(rate) * 0.5], axis=1)
    found = read_sound(recorded(stereo, rate, kind), 16000)
    np.testing.assert_allclose(found[200:-200], tone(16000)[200:-200], atol=1e-3)


def test_bad_sound_is_refused():
    for content, words in [
        (b"RIFF", "not sound"),
        (recorded(np.zeros(0), 8000), "no sound"),
        (recorded(np.zeros(8000 * 31), 8000), "lasts 31.0 s"),
    ]:
        with pytest.raises(ModuleError, match=words):
            read_sound(content, 16000, most_seconds=30)
