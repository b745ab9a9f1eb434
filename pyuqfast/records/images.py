"""An image as a user gives it, and as clean pages of RGB pixels. It is read at its first use."""

import base64
import binascii
import functools
import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from pyuqfast import _checks
from pyuqfast.errors import InputError, InputTypeError

MAX_IMAGES = 32  # in one request, with each page counted
MAX_PIXELS = 64_000_000  # of all the pages of one file
MAX_BYTES = 64 << 20
_FETCH_SECONDS = 30
_THUMBNAIL = 192, 192
# Pillow knows more, and reads some of those by running another program.
_FORMATS = "PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "PPM", "JPEG2000"
_SIXTEEN_BITS = 0xFFFF


class Sources(NamedTuple):
    """Where an image may come from, beside its own bytes. By default it may not."""

    folder: str | None = None  # Files may be read, and a relative path starts here.
    fetches: bool = False


FILES = Sources(folder="")  # relative to the working folder


class Image:
    """`given` is a path, a URL, a data URL, bytes, a PIL image, or a data set's cell for one."""

    def __init__(self, given: Any, sources: Sources) -> None:
        if isinstance(given, Mapping) and given.keys() <= {"bytes", "path"}:
            given = given.get("bytes") or given.get("path")
        if isinstance(given, str) and "\0" in given:  # as a table's binary cell arrives
            given = given.encode(errors="surrogateescape")
        self._given = os.fspath(given) if isinstance(given, os.PathLike) else given
        self._sources = sources

    def __repr__(self) -> str:
        return f"Image({self.digest})"

    @property
    def _scheme(self) -> str:
        """ "data", "http" or "file" for text, and nothing for pixels or bytes."""
        if not isinstance(self._given, str):
            return ""
        start = self._given[:8].lower()
        if start.startswith("data:"):
            return "data"
        return "http" if start.startswith(("http://", "https://")) else "file"

    @property
    def name(self) -> str | None:
        return self._given[:300] if self._scheme in ("file", "http") else None

    @property
    def is_a_file(self) -> bool:
        return self._scheme == "file"

    def _error(self, cause: str) -> InputError:
        return InputError(
            f"{f'The image {self.name!r}' if self.name else 'An image'} {cause}", "images"
        )

    def check_source(self) -> None:
        if self.name is not None and self._sources.folder is None:
            raise InputError(
                "An image must be a data URL: no file is read, and nothing is fetched.", "images"
            )
        if self._scheme == "http" and not self._sources.fetches:
            raise self._error("is not fetched: download it, or give `run` --fetch-images.")

    @functools.cached_property
    def _content(self) -> Any:
        """Its file's bytes, or a PIL image."""
        self.check_source()
        given = self._given
        if self._scheme:
            readers = {"data": self._decoded, "file": self._read, "http": self._fetched}
            given = readers[self._scheme]()
        if isinstance(given, (bytes, bytearray, memoryview)):
            if len(given) > MAX_BYTES:
                raise self._error(f"is larger than {MAX_BYTES >> 20} MiB.")
            return bytes(given)
        if not hasattr(given, "getexif"):
            kind = type(given).__name__
            message = f"An image must be a path, bytes, a data URL or a PIL image, not {kind}."
            raise InputTypeError(message, "images")
        return given

    def _decoded(self) -> bytes:
        heading, _, text = self._given.partition(",")
        try:
            if heading.lower().endswith(";base64"):
                return base64.b64decode("".join(text.split()), validate=True)
        except (binascii.Error, ValueError):
            pass
        raise self._error("is no data URL of the form data:image/png;base64,...")

    def _read(self) -> bytes:
        path = Path(self._sources.folder or "") / os.path.expanduser(self._given)  # noqa: PTH111
        try:
            if path.exists() and not path.is_file():
                raise self._error("is not a file.")
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}.") from None

    def _fetched(self) -> bytes:
        import httpx2

        data = bytearray()
        try:
            with httpx2.stream(
                "GET", self._given, timeout=_FETCH_SECONDS, follow_redirects=True
            ) as reply:
                for chunk in reply.raise_for_status().iter_bytes():
                    data += chunk
                    if len(data) > MAX_BYTES:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise self._error(f"could not be fetched: {str(error).splitlines()[0]:.200}.") from None
        return bytes(data)

    @functools.cached_property
    def digest(self) -> str:
        """Of its content. One that cannot be read is known by its name."""
        state = xxhash.xxh3_128()
        try:
            if isinstance(self._content, bytes):
                return xxhash.xxh3_128_hexdigest(self._content)
            for page in self.pages:
                state.update(f"{page.size}".encode() + page.tobytes())
        except InputError:
            state.update(repr(self.name).encode())
        return state.hexdigest()

    @functools.cached_property
    def pages(self) -> list[Any]:
        """Raises InputError if it is damaged. One past a limit is refused before it is decoded."""
        _checks.installed("images", "PIL")
        from PIL import Image as pillow
        from PIL import UnidentifiedImageError

        content = self._content
        try:
            if not isinstance(content, bytes):
                return self._pages_of(content)
            pillow.init()
            formats = [name for name in _FORMATS if name in pillow.OPEN]
            with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
                return self._pages_of(pillow.open(io.BytesIO(content), formats=formats))
        except InputError:
            raise
        except pillow.DecompressionBombError:
            raise self._error(f"has over {MAX_PIXELS:,} pixels: make it smaller.") from None
        except UnidentifiedImageError:
            advice = "save a PDF's pages, or a HEIC photo, as PNG or JPEG"
            raise self._error(
                f"is no PNG, JPEG, WebP, TIFF, GIF, BMP or AVIF file: {advice}."
            ) from None
        except Exception as error:  # each decoder has errors of its own
            raise self._error(f"is damaged: {error!s:.200}.") from None

    def _pages_of(self, image: Any) -> list[Any]:
        # The further frames of a phone's JPEG are previews and depth maps.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if count > 1 and image.format != "TIFF":
            raise self._error(f"is an animation of {count:,} frames: give one frame.")
        if count > MAX_IMAGES:
            raise self._error(f"has {count:,} pages, and the limit is {MAX_IMAGES}.")

        def frames() -> Any:
            for number in range(count):
                if count > 1:
                    image.seek(number)
                yield image

        pixels = sum(frame.width * frame.height for frame in frames())
        if not 0 < pixels <= MAX_PIXELS:
            raise self._error(f"has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}.")
        return [self._clean(frame) for frame in frames()]

    def _clean(self, frame: Any) -> Any:
        """Return it as a viewer shows it: upright, in 8 bits of RGB, and on white."""
        from PIL import Image as pillow
        from PIL import ImageCms, ImageOps

        image: Any = ImageOps.exif_transpose(frame)
        if image.mode.startswith(("I", "F")):
            image = self._in_eight_bits(image)
        if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
        if image.has_transparency_data:
            white = pillow.new("RGBA", image.size, "white")
            image = pillow.alpha_composite(white, image.convert("RGBA"))
        clean = image.convert("RGB")
        clean.info.clear()
        return clean

    def _in_eight_bits(self, image: Any) -> Any:
        """Pillow would cut every value off at 255, which makes most of a 16-bit scan white."""
        import numpy as np
        from PIL import Image as pillow

        values = np.asarray(image)
        if image.mode == "F" or not 0 <= values.min() <= values.max() <= _SIXTEEN_BITS:
            raise self._error("has 32-bit values, whose white is unknown: save it in 8 or 16 bits.")
        is_narrow = image.mode == "I" and values.max() <= 0xFF  # as `convert("I")` leaves 8 bits
        gray = values if is_narrow else (values.astype(np.uint32) + 128) // 257
        if "transparency" in image.info:
            gray = np.where(values == image.info["transparency"], 0xFF, gray)
        return pillow.fromarray(gray.astype(np.uint8))

    def thumbnail(self) -> str | None:
        """Return a small data URL of its first page, if a model has read that."""
        if "pages" not in vars(self):
            return None
        from PIL import ImageOps

        first = self.pages[0]
        small = first.reduce(max(min(first.size) // (2 * _THUMBNAIL[0]), 1))
        return data_url(ImageOps.pad(small, _THUMBNAIL, color="white"), "JPEG")


def data_url(page: Any, file_format: str = "PNG") -> str:
    data = io.BytesIO()
    page.save(data, file_format, compress_level=1)
    return f"data:image/{file_format.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"
