import io

import numpy as np
import pytest
import soundfile
from PIL import Image

from hetero.errors import ModuleError
from hetero.modules.hf.media import read_picture, read_sound


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def recorded(samples, rate, kind="WAV", **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind, **options)
    return file.getvalue()


GREY = Image.fromarray(np.tile(np.arange(0, 240, 10, dtype=np.uint8), (16, 1)))
TURNED = Image.Exif()
TURNED[0x0112] = 6
SHADES = np.asarray(GREY)


def drawn_in_black(mode):
    """It is `GREY` on a white page."""
    return Image.fromarray(np.dstack([SHADES * 0, 255 - SHADES])).convert(mode)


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
    "content",
    [
        saved(drawn_in_black("LA")),
        saved(drawn_in_black("RGBA")),
        saved(drawn_in_black("RGBA"), "WEBP", lossless=True),
        saved(drawn_in_black("RGBA"), "TIFF"),
        saved(Image.fromarray(SHADES / np.float32(255)), "TIFF"),
        saved(Image.fromarray(SHADES.astype(np.uint16) * 257), "TIFF"),
        saved(Image.fromarray((SHADES.astype(np.uint16) * 257).astype(">u2")), "TIFF"),
        b"P5 24 16 1020\n" + (SHADES.astype(np.uint16) * 4).astype(">u2").tobytes(),
    ],
    ids=["LA", "RGBA", "clear WebP", "clear TIFF", "floats", "16 bits", "big-endian", "10 bits"],
)
def test_a_clear_or_deep_picture_is_what_a_viewer_shows(content):
    found = np.asarray(read_picture(content))
    np.testing.assert_allclose(found.astype(int), np.asarray(GREY.convert("RGB")), atol=1)


@pytest.mark.parametrize(("mode", "kind"), [("P", "GIF"), ("P", "PNG"), ("L", "PNG")])
def test_a_colour_that_stands_for_clear_is_white(mode, kind):
    found = np.asarray(read_picture(saved(GREY.convert(mode), kind, transparency=0)))
    np.testing.assert_array_equal(found[..., 0], np.where(SHADES == 0, 255, SHADES))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "not a picture"),
        (lambda: saved(GREY, "EPS"), "not a picture"),
        (lambda: saved(Image.effect_noise((64, 64), 9), "JPEG")[:900], "damaged"),
        (lambda: saved(Image.new("1", (10_000, 10_000))), "over 90,000,000 pixels"),
        (lambda: saved(Image.new("1", (20_000, 10_000))), "over 90,000,000 pixels"),
        (lambda: saved(Image.new("1", (1, 60_000))), "200 times the other"),
        (lambda: saved(Image.fromarray(SHADES.astype(np.uint16))), "reach the model black"),
        (lambda: saved(Image.fromarray(SHADES.astype(np.uint16) * 17)), "reach the model black"),
        (lambda: saved(GREY.convert("I"), "TIFF"), "from 0 to 230, .* which is white"),
        (lambda: saved(GREY.convert("F"), "TIFF"), "from 0 to 230, .* which is white"),
        (lambda: saved(Image.new("F", (4, 4), np.nan), "TIFF"), "which is white"),
        (lambda: saved(Image.merge("LA", [GREY.point([255] * 256), GREY])), "white drawing"),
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


def noisy_at_first():
    """Ten seconds, whose first frames are the largest, so that a guess from them falls short."""
    samples = np.tile(tone(16000), 10)
    samples[:16000] += np.random.default_rng(0).normal(0, 0.1, 16000)
    return samples


def mp3_without_length():
    whole = recorded(noisy_at_first(), 16000, "MP3", bitrate_mode="VARIABLE", compression_level=0.3)
    return whole[whole.index(whole[:2], whole.index(b"Xing")) :]


def flac_that_claims(count):
    content = bytearray(recorded(noisy_at_first(), 16000, "FLAC"))
    content[22:42] = count.to_bytes(4) + bytes(16)
    return bytes(content)


def wav_that_claims(size):
    content = recorded(noisy_at_first(), 16000)
    return content[:40] + size.to_bytes(4, "little") + content[44:]


def joined_halves(kind, **options):
    return b"".join(
        recorded(half, 16000, kind, **options) for half in np.split(noisy_at_first(), 2)
    )


@pytest.mark.parametrize(
    "content",
    [
        mp3_without_length,
        lambda: flac_that_claims(0),
        lambda: flac_that_claims(16000),
        lambda: flac_that_claims(1 << 31),
        lambda: wav_that_claims(0),
        lambda: wav_that_claims(32000),
        lambda: wav_that_claims(0xFFFFFFFF),
        lambda: joined_halves("MP3"),
        lambda: joined_halves("OGG"),
        lambda: joined_halves("OGG", subtype="OPUS"),
    ],
)
def test_all_of_a_sound_is_heard_and_counted_whatever_its_header_says(content):
    found = read_sound(content(), 16000, most_seconds=30)
    assert len(found) / 16000 == pytest.approx(10.1, abs=0.2)
    assert found[-8000:-4000].std() == pytest.approx(tone(16000).std(), rel=0.1)
    with pytest.raises(ModuleError, match=r"lasts 10\.\d s"):
        read_sound(content(), 16000, most_seconds=5)


@pytest.mark.parametrize("kind", ["MP3", "FLAC", "OGG"])
def test_a_sound_with_a_true_header_has_libsndfiles_samples(kind):
    content = recorded(noisy_at_first(), 16000, kind)
    expected, _ = soundfile.read(io.BytesIO(content), dtype="float32")
    np.testing.assert_allclose(read_sound(content, 16000, most_seconds=10), expected, atol=1e-4)
