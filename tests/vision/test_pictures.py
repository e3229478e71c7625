"""Pictures as people send them, the limits on them, and the memory that they may take."""

import asyncio
import base64
import random
import struct
import textwrap
import zlib
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from engine.config.options import Options
from engine.frontend.media import urls
from engine.frontend.media.parts import PictureError
from engine.frontend.media.reader import PictureReader
from engine.frontend.routing import Router
from engine.scheduler.image import PromptImage
from engine.server.picture_budget import PictureBudget
from support.pictures import Unchanged, as_base64, data_url, make_reader, noise, pixels_of, saved

PICTURE = noise()
PIXELS = np.asarray(PICTURE)
GREY = PIXELS[..., 0]
FEW_COLORS = PICTURE.quantize(16)
FLAT = Image.new("RGB", (24, 16), (200, 100, 50))


def as_rgb(grey):
    return np.stack([grey] * 3, -1)


def over(background, colors, alpha):
    return colors * (alpha[..., None] / 255) + np.array(background) * (1 - alpha[..., None] / 255)


def animated(first, format, **settings):
    return saved(first, format, save_all=True, append_images=[noise(seed=1)], **settings)


WITH_ALPHA = Image.fromarray(np.dstack([PIXELS, GREY]))
DEEP = Image.fromarray(GREY.astype(np.uint16) * 257)
PALETTE = np.asarray(FEW_COLORS.convert("RGB"))
HOLED = np.where(np.asarray(FEW_COLORS)[..., None] == 3, 255, PALETTE)
FILES = {
    "png": (saved(PICTURE), PIXELS, 0),
    "jpeg": (saved(FLAT, "JPEG"), FLAT, 2),
    "progressive jpeg": (saved(FLAT, "JPEG", progressive=True), FLAT, 2),
    "a phone's jpeg with a second picture": (animated(FLAT, "MPO"), FLAT, 2),
    "cmyk": (saved(Image.new("CMYK", (24, 16), (55, 155, 205, 0)), "JPEG"), FLAT, 2),
    "broken exif": (saved(PICTURE, exif=b"Exif\0\0not a TIFF header"), PIXELS, 0),
    "webp": (saved(PICTURE, "WEBP", lossless=True), PIXELS, 0),
    "palette": (saved(FEW_COLORS), PALETTE, 0),
    "grey": (saved(Image.fromarray(GREY)), as_rgb(GREY), 0),
    "one bit": (saved(Image.fromarray(GREY > 99)), as_rgb((GREY > 99) * 255), 0),
    "16 bits": (saved(DEEP), as_rgb(GREY), 0),
    "16 bits with a hole": (
        saved(DEEP, transparency=int(GREY[0, 0]) * 257),
        as_rgb(np.where(GREY[0, 0] == GREY, 255, GREY)),
        0,
    ),
    "alpha": (saved(WITH_ALPHA), over(255, PIXELS, GREY), 1),
    "webp with alpha": (saved(WITH_ALPHA, "WEBP", lossless=True), over(255, PIXELS, GREY), 1),
    "grey with alpha": (saved(Image.fromarray(PIXELS[..., :2])), over(255, as_rgb(GREY), PIXELS[..., 1]), 1),
    "palette with a hole": (saved(FEW_COLORS, transparency=3), HOLED, 0),
    "gif with a hole": (saved(FEW_COLORS, "GIF", transparency=3), HOLED, 0),
    "animated gif": (animated(FEW_COLORS, "GIF"), PALETTE, 0),
    "animated png": (animated(PICTURE, "PNG"), PIXELS, 0),
    "animated webp": (animated(PICTURE, "WEBP", lossless=True), PIXELS, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name):
    file, expected, tolerance = FILES[name]
    np.testing.assert_allclose(pixels_of(data_url(file)).astype(int), np.asarray(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation(format, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        PICTURE.save(path := tmp_path / "photo", format, exif=exif)
        with Image.open(path) as opened:
            expected = np.asarray(ImageOps.exif_transpose(opened))
            assert expected.shape[0] == (16 if orientation < 5 else 24)
            assert np.array_equal(pixels_of(data_url(path.read_bytes())), expected)
            assert np.array_equal(pixels_of(opened), expected)
            assert opened.size == PICTURE.size


def test_another_background():
    reader = make_reader(media_io_kwargs={"image": {"rgba_background_color": [0, 0, 99]}})
    np.testing.assert_allclose(pixels_of(WITH_ALPHA, reader), over([0, 0, 99], PIXELS, GREY), atol=1)


@pytest.mark.parametrize("piece", [64, 2**18])
def test_data_urls_as_clients_write_them(monkeypatch, piece):
    monkeypatch.setattr(urls, "_PIECE", piece)
    file = saved(PICTURE)
    file += b"\0" * ((1 - len(file)) % 3)
    text = as_base64(file)
    assert text.endswith("==") and {"+", "/"} <= set(text)
    headers = ["data:image/jpeg", "data:image/jpg", "data:application/octet-stream", "data:", "data:a/b;charset=utf-8"]
    payloads = ["\r\n".join(textwrap.wrap(text, 76)), text.rstrip("="), base64.urlsafe_b64encode(file).decode()]
    for url in [
        *(f"{header};base64,{text}" for header in headers),
        *(f"data:image/png;base64,{payload}" for payload in [*payloads, quote(text, safe="")]),
        f" DATA:IMAGE/PNG;BASE64, {text}\n",
        f"data:image/png,{quote(file)}",
    ]:
        assert np.array_equal(pixels_of(url), PIXELS), url[:40]


def test_what_python_can_give():
    for given in (PICTURE, PIXELS, PIXELS.transpose(2, 0, 1), torch.tensor(PIXELS), saved(PICTURE)):
        assert np.array_equal(pixels_of(given), PIXELS)
    for given in (GREY, GREY[..., None]):
        assert np.array_equal(pixels_of(given), as_rgb(GREY))


def claiming(width, height):
    """A small PNG whose header claims this size."""
    file = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


REFUSED = {
    "empty": ("data:image/png;base64,", "not a PNG, JPEG, WebP or GIF"),
    "svg": ("data:image/svg+xml,<svg/>", "not a PNG"),
    **{format: (data_url(saved(PICTURE, format)), "not a PNG") for format in ("BMP", "TIFF", "PDF")},
    "not base64": ("data:image/png;base64,b'iVBOR'", "not valid base64"),
    "not ascii": ("data:image/png;base64,iVBé", "not valid base64"),
    "no comma": ("data:image/png;base64", "without a comma"),
    "bare base64": (as_base64(PICTURE), "no URL"),
    "a path": ("picture.png", "no URL"),
    "many pixels": (data_url(claiming(8193, 8192)), "8193 × 8192 pixels"),
    "far more pixels": (data_url(claiming(2**20, 2**20)), "far more than the 67108864 pixels"),
    "many bytes": (saved(PICTURE).ljust(urls.MAX_BYTES + 1), "more than the 33554432 bytes"),
    "floats": (PIXELS / 255, "float64"),
    "no pixels": (Image.new("RGB", (0, 4)), "0 × 4 pixels"),
    "a number": (3, "of type int"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_before_it_is_decoded(monkeypatch, name):
    source, expected = REFUSED[name]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(PictureError, match=expected):
        pixels_of(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_refused(format):
    file, generator = saved(noise(64, 64), format), random.Random(0)
    with pytest.raises(PictureError, match="broken"):
        pixels_of(file[: len(file) * 2 // 3])
    refused = 0
    for _ in range(40):
        damaged = bytearray(file)
        damaged[generator.randrange(40)] ^= 1 << generator.randrange(4)
        try:
            assert pixels_of(damaged).shape[2] == 3
        except PictureError:
            refused += 1
    assert refused


def test_the_cache_spares_repeats_and_is_bounded():
    reader = make_reader(mm_processor_cache_gb=2.5 * 100 * 100 * 3 / 2**30)
    first, second, third = (data_url(noise(100, 100, seed)) for seed in range(3))
    calls = []
    for url in (first, second, first, third, first, second):
        reader.read(url, reader.default)
        calls.append(reader.default.processor.calls)
    assert calls == [1, 2, 2, 3, 3, 4]
    other = reader.resizer({"max_pixels": 1})
    reader.read(second, other)
    reader.read(second, other, cache_salt="a")
    assert other.processor.calls == 2


def test_a_requests_settings_win_and_come_last():
    seen, server = [], {"images_kwargs": {"size": {"a": 1, "b": 2}, "max_pixels": 3}}
    options = Options(model="model", mm_processor_kwargs=server)
    reader = PictureReader(options, lambda kwargs: seen.append(kwargs) or Unchanged(), max_features=1024)
    reader.resizer({"size": {"b": 4}})
    assert list(seen[-1].items()) == [("max_pixels", 3), ("size", {"a": 1, "b": 4})]


def test_a_key_names_the_pixels_and_their_shape():
    reader = make_reader()
    alike = [PICTURE, data_url(PICTURE), saved(PICTURE, "WEBP", lossless=True)]
    assert len({reader.read(source, reader.default).key for source in alike}) == 1
    unlike = [PICTURE, noise(seed=1), PIXELS.reshape(24, 16, 3)]
    assert len({reader.read(source, reader.default).key for source in unlike}) == 3


def test_routing_tells_pictures_apart():
    reader, router = make_reader(), Router(2, by_prefix=True)
    one, two = ([PromptImage(reader.read(noise(seed=seed), reader.default), [(3, 16)])] for seed in (0, 1))
    replicas = [router.assign(id_, [7] * 64, images=images) for id_, images in enumerate([one, two, two, one])]
    assert replicas == [0, 1, 1, 0]


def test_requests_that_each_hold_a_part_of_the_budget_all_finish():
    async def run():
        budget, held, peak = PictureBudget(100), {}, 0

        async def request(index):
            nonlocal peak
            try:
                for _ in range(4):
                    await budget.take(30)
                    held[index] = held.get(index, 0) + 30
                    peak = max(peak, sum(held.values()))
                    await asyncio.sleep(0)
                    held[index] -= 10
                    budget.give_back(10)
            finally:
                held.pop(index, None)
            return index

        tasks = [asyncio.create_task(request(index)) for index in range(20)]
        await asyncio.sleep(0)
        for task in (tasks[0], tasks[9]):  # one holds, and one waits
            task.cancel()
        results = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60)
        return peak, [result for result in results if isinstance(result, int)]

    peak, finished = asyncio.run(run())
    assert 90 <= peak <= 100 + 90
    assert finished == [index for index in range(20) if index not in (0, 9)]
