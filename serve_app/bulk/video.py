"""Reads clips and live sources, and writes clips, with PyAV."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import IO

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace
from PIL import Image as Pillow

from deployments.contract.errors import TagserveError, cause_of
from serve_app.bulk.names import Place, is_web, without_secrets
from serve_app.bulk.photos import Photo

_TICK = Fraction(1, 1000)  # Matroska rounds times to this, and so do we
_MISSING_SECONDS = 1
_JUMP_SECONDS = 1
_SILENCE_SECONDS = 10
_REOPEN_SECONDS = 1


class _Sampler:
    """Takes the first frame in each `1 / fps` seconds."""

    def __init__(self, fps: float | None) -> None:
        self._fps, self._last = fps, -1

    def takes(self, seconds: float) -> bool:
        if self._fps is None:
            return True
        last, self._last = self._last, math.floor((seconds + _TICK) * self._fps)
        return self._last != last


def clip_frames(file: IO[bytes], whole: Photo, fps: float | None) -> Iterator[Photo]:
    """Yields the frames that are sound, and then raises if any were not."""
    sampler, start, end, damaged_at, is_smeared = _Sampler(fps), None, 0.0, None, False
    try:
        # With no protocol allowed, a playlist under a clip's name can't make us fetch what it lists.
        with av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as clip:
            stream = _stream_of(clip)
            stream.thread_type = "AUTO"
            number, step = -1, _step(stream)
            for frame in _decoded(clip, stream):
                if frame is None:
                    damaged_at, is_smeared = damaged_at or end - (start or 0), True
                    continue
                at = end if frame.pts is None else frame.time
                # The decoder does not say how many frames it lost, but the gap does.
                number += 1 + (max(0, round((at - end) / step)) if is_smeared else 0)
                start, end = at if start is None else start, at + step
                is_smeared &= not frame.key_frame  # until then, frames build on the lost one
                if not is_smeared and sampler.takes(seconds := round(at - start, 3)):
                    yield _photo(frame, stream, whole, number, seconds)
    except (av.FFmpegError, OSError) as error:
        raise TagserveError("bad_image", f"The video can't be read: {cause_of(error)}.") from None
    if damaged_at is not None or start is None:
        message = f"The video is damaged or cut short at {damaged_at or 0:.1f} s, so some frames have no row."
        raise TagserveError("bad_image", f"{message} Copy it again, delete this row, and pass --resume.")


def _decoded(clip: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame | None]:
    """Yields None for a frame that can't be decoded, and once more if the clip ends too soon."""
    reached = 0.0
    for packet in clip.demux():  # the sound too, which may go on for longer
        if (at := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
            reached = max(reached, float((at + (packet.duration or 0)) * packet.time_base))
        try:
            yield from stream.decode(packet) if packet.stream is stream else ()
        except av.InvalidDataError:
            yield None
    # FFmpeg works out an AVI's length from what is left of it.
    stated = (
        stream.frames * _step(stream) if clip.format.name == "avi" else (clip.duration or 0) / av.time_base
    )
    if reached < stated - _MISSING_SECONDS:
        yield None


def live_frames(
    source: str, fps: float | None, stop: threading.Event, warn: Callable[[str], None]
) -> Iterator[Photo]:
    """Yields frames as they come, until `stop`. A source that has worked is opened again if it breaks."""
    name, sampler, count, said_at = without_secrets(source, live=True), _Sampler(fps), 0, 0
    whole = Photo(Place(name), name, bytes, is_live=True)
    form = "v4l2" if source.startswith("/dev/") else None
    while True:
        cause = "It has ended"
        try:
            options = {"rtsp_flags": "prefer_tcp"}  # lost packets would smear the picture
            with av.open(source, "r", form, options, timeout=_SILENCE_SECONDS) as live:
                stream = _stream_of(live)
                if is_web(source) and (live.size or 0) > 0 and live.format.name != "hls":
                    message = f"{name} is a file, not a stream. For a photo, add --no-live."
                    raise TagserveError("bad_request", f"{message} For a video, download it first.")
                frames = live.decode(stream)
                for frame in _paced(frames) if live.format.name == "hls" else frames:
                    if stop.is_set():
                        return
                    if sampler.takes(now := round(time.time(), 3)):
                        yield _photo(frame, stream, whole, count, now)
                    count += 1
        except av.ExitError:
            cause = f"It was silent for {_SILENCE_SECONDS} s"
        except (av.FFmpegError, OSError) as error:
            cause = cause_of(error)  # the error's own text has the password
        if not count:
            raise TagserveError("not_found", f"{name} can't be opened: {cause}. Check its address and login.")
        if said_at != (said_at := count):
            warn(f"{name}: {cause}. It will be opened again.")
        if stop.wait(_REOPEN_SECONDS):
            return


def _paced(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """HLS brings seconds of frames at once, of which only the last would be answered."""
    offset = None
    for frame in frames:
        late = time.monotonic() - (frame.time or 0)
        if offset is None or offset - late > _JUMP_SECONDS:  # the stream's clock has jumped
            offset = late
        time.sleep(max(0, offset - late))
        yield frame


def _stream_of(container: av.container.InputContainer) -> av.VideoStream:
    if not container.streams.video:
        raise TagserveError("bad_image", "It has no picture, but only sound or data.")
    return container.streams.video[0]


def _step(stream: av.VideoStream) -> float:
    return 1 / float(stream.guessed_rate or 25)


def _photo(frame: av.VideoFrame, stream: av.VideoStream, whole: Photo, number: int, seconds: float) -> Photo:
    width = round(frame.width * (stream.sample_aspect_ratio or 1))

    @cache
    def read() -> bytes:
        """BMP loses nothing, and costs only a copy."""
        pixels = frame.to_ndarray(format="bgr24", width=width, threads=1)
        return bytes(cv2.imencode(".bmp", _upright(pixels, frame))[1])

    place = Place(whole.place.file, number, seconds)
    return replace(whole, place=place, read=read, size=3 * width * frame.height)


def _upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Turns and mirrors as a player does. A stored pixel (x, y) is shown at (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    if abs(b) > abs(a):
        pixels, a, d = cv2.transpose(pixels), c, b
    return cv2.flip(pixels, int(a < 0) - 2 * int(a < 0 and d < 0)) if min(a, d) < 0 else pixels


class ClipWriter:
    """H.264 in MP4, which every browser plays. Each frame is shown at its own time."""

    def __init__(self, path: Path, size: tuple[int, int], start: float, is_live: bool) -> None:
        # A live source can't be drawn again, so it is written in pieces that outlast a kill.
        pieces = {
            "movflags": "empty_moov+default_base_moof",
            "frag_duration": "2000000",
            "flush_packets": "1",
        }
        self._clip = av.open(f"file:{path}", "w", "mp4", pieces if is_live else {"movflags": "faststart"})
        self._stream = self._clip.add_stream(
            "libx264",
            options={"preset": "veryfast", "crf": "20"} | ({"tune": "zerolatency"} if is_live else {}),
        )
        self._stream.width, self._stream.height = (max(2, side - side % 2) for side in size)
        context = self._stream.codec_context
        context.pix_fmt, context.time_base, context.colorspace = "yuv420p", _TICK, Colorspace.ITU709
        self._start, self._last = start, -1

    def add(self, picture: Pillow.Image, seconds: float) -> None:
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24").reformat(
            self._stream.width, self._stream.height, "yuv420p", dst_colorspace=Colorspace.ITU709
        )
        self._last = max(self._last + 1, round((seconds - self._start) / _TICK))
        frame.pts, frame.time_base = self._last, _TICK
        self._clip.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._clip:
            self._clip.mux(self._stream.encode())
