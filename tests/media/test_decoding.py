"""Photos and clips as people save them."""

import io
import struct
import zlib

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from fusee.errors import RequestError
from fusee.inputs.audio import read_audio
from fusee.inputs.images import read_image
from fusee.inputs.media_files import MOST_BYTES
from fusee.inputs.media_parts import media_data, media_part

UPRIGHT = np.random.default_rng(0).choice(np.array([0, 51, 204, 255], np.uint8), (12, 20, 3))
GRAY = UPRIGHT[..., 0]
HOLE = np.arange(20) < 5  # the columns that are transparent


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(source):
    image = read_image(source)
    assert image.mode == "RGB"
    return np.asarray(image)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, UPRIGHT[:, ::-1]), (3, UPRIGHT[::-1, ::-1]), (6, np.rot90(UPRIGHT)), (8, np.rot90(UPRIGHT, -1))],
    ids=["mirrored", "180", "right", "left"],
)
def test_exif_rotation_in_a_file_and_in_an_open_image(orientation, stored, kind):
    (exif := Image.Exif())[0x0112] = orientation
    file = saved(Image.fromarray(stored.copy()), kind, exif=exif, lossless=True)
    for source in (file, Image.open(io.BytesIO(file)), read_image(file)):
        assert np.array_equal(pixels(source), UPRIGHT)


def test_a_turned_jpeg_and_one_in_cmyk():
    (exif := Image.Exif())[0x0112] = 6
    flat = np.repeat(np.array([[[200, 30, 30], [30, 30, 200]]], np.uint8), 16, 1).repeat(16, 0)
    for mode in ("RGB", "CMYK"):
        file = saved(Image.fromarray(np.rot90(flat).copy()).convert(mode), "JPEG", exif=exif, quality=98, subsampling=0)
        assert np.abs(pixels(file).astype(int) - flat).max() <= 3


def test_transparency_is_white():
    alpha = np.broadcast_to(np.where(HOLE, 0, 255).astype(np.uint8), GRAY.shape)
    palette = Image.fromarray(np.where(HOLE, 7, GRAY).astype(np.uint8), "P")
    palette.putpalette([level for level in range(256) for _ in range(3)])
    keyed = Image.fromarray(np.where(HOLE[:, None], 7, UPRIGHT).astype(np.uint8))
    for file, opaque in [
        (saved(Image.fromarray(np.dstack((UPRIGHT, alpha)))), UPRIGHT),
        (saved(Image.fromarray(np.dstack((GRAY, alpha)))), GRAY[..., None]),
        (saved(palette, transparency=7), GRAY[..., None]),
        (saved(palette, "GIF", transparency=7), GRAY[..., None]),
        (saved(keyed, transparency=(7, 7, 7)), UPRIGHT),
        (saved(Image.fromarray(np.where(HOLE, 7, GRAY * np.uint16(257))), transparency=7), GRAY[..., None]),
    ]:
        assert (pixels(file) == np.where(HOLE[:, None], 255, opaque)).all()
    assert pixels(Image.new("RGBA", (1, 1), (0, 0, 0, 51))).tolist() == [[[204] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(kind):
    assert (pixels(saved(Image.fromarray(GRAY * np.uint16(257)), kind)) == GRAY[..., None]).all()


def test_arrays_and_paths(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(Image.fromarray(UPRIGHT)))
    for source in (path, UPRIGHT, torch.from_numpy(UPRIGHT).permute(2, 0, 1)):
        assert np.array_equal(pixels(source), UPRIGHT)


def png_header(width, height):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (png_header(9000, 9000), "at most 67108864 pixels, and at least one. This has 9000 by 9000"),
        (png_header(10**5, 10**5), "at most 67108864 pixels"),
        (saved(Image.fromarray(UPRIGHT))[:100], "cannot be decoded: image file is truncated"),
        (saved(Image.fromarray(UPRIGHT), "EPS"), "not an image in one of the formats"),
        (saved(Image.fromarray(GRAY.astype(np.float32)), "TIFF"), "32-bit samples"),
        (b"", "not an image"),
        (UPRIGHT / 255, "array of uint8"),
    ],
    ids=range(7),
)
def test_images_that_are_refused(source, message):
    with pytest.raises(RequestError, match=message):
        read_image(source)


def test_a_file_past_the_limit(tmp_path):
    with (path := tmp_path / "large").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(RequestError, match=f"at most {MOST_BYTES} bytes"):
        read_image(path)


def tones(rate, seconds=1.0):
    """A different one on each of two channels."""
    times = np.arange(round(rate * seconds))[:, None] / rate
    return (0.4 * np.sin(2 * np.pi * times * [440, 1000])).astype(np.float32)


def recorded(samples, rate, kind):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    return file.getvalue()


def heard(source):
    return read_audio(source, 16000, 0.03, 30)


@pytest.mark.parametrize(("kind", "tolerance"), [("WAV", 1e-3), ("FLAC", 1e-3), ("MP3", 0.1)])
@pytest.mark.parametrize("rate", [8000, 44100, 48000])
def test_stereo_files_become_mono_at_the_models_rate(rate, kind, tolerance):
    samples, expected = heard(recorded(tones(rate), rate, kind)), tones(16000).mean(1)
    assert samples.shape == (16000,) and samples.dtype == np.float32
    assert np.linalg.norm((samples - expected)[400:-400]) < tolerance * np.linalg.norm(expected)


def test_samples_as_libraries_give_them():
    stereo = tones(16000)
    for given in (
        stereo,
        stereo.T,
        torch.from_numpy(stereo.T),
        (stereo * 32768).astype(np.int16),
        stereo.mean(1).tolist(),
    ):
        assert np.abs(heard((given, 16000)) - stereo.mean(1)).max() < 1e-4
    assert np.abs(heard(((stereo * 128 + 128.5).astype(np.uint8), 16000.0)) - stereo.mean(1)).max() < 0.005
    assert len(heard(recorded(tones(44100, 30), 44100, "WAV"))) == 480000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (recorded(tones(48000, 0.01), 48000, "WAV"), "lasts 0.01 s, and this model takes 0.03 to 30 s"),
        (recorded(tones(8000, 31), 8000, "FLAC"), "longer than 30 s"),
        ((tones(8000, 31), 8000), "lasts 31 s"),
        ((tones(8000), 0), "rate must be"),
        ((np.full(9000, np.nan), 8000), "not finite"),
        ((np.zeros((9000, 9)), 8000), "1 to 8 channels"),
        (b"RIFF but no more", "cannot be read as WAV"),
        ("a.wav", "must be .samples, rate."),
    ],
    ids=range(8),
)
def test_clips_that_are_refused(source, message):
    with pytest.raises(RequestError, match=message):
        heard(source)


def source_of(url, folder=None):
    return media_data([media_part({"type": "image_url", "image_url": {"url": url}})], {}, folder)["image"][0]


def test_data_urls_as_clients_write_them():
    for text in ("+/8=", "+/8", "-_8=", "+/\r\n8=\n", "%2B%2F8%3D"):
        assert source_of(f"data:image/png;base64,{text}") == b"\xfb\xff"
    for url, message in (
        ("data:;base64,a*b!", "not valid base64"),
        ("a.png", "must begin with"),
        ("ftp://a", "must begin"),
    ):
        with pytest.raises(RequestError, match=message):
            source_of(url)


def test_local_files_only_within_the_allowed_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    for path in (inside := folder / "a b.png", outside := tmp_path / "media.png"):
        path.touch()
    (folder / "link.png").symlink_to(outside)
    assert source_of(inside.as_uri(), folder) == inside
    with pytest.raises(RequestError, match="needs allowed_local_media_path"):
        source_of(inside.as_uri())
    for name in ("../media.png", "%2E%2E/media.png", "link.png", "absent.png", "", "a%00"):
        with pytest.raises(RequestError, match="is not a file within"):
            source_of(f"{folder.as_uri()}/{name}", folder)
