"""What the name of a path or a URL says, and how rows show it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from deployments.evaluation.photos import is_photo

_VIDEOS = frozenset(".mp4 .m4v .mov .3gp .mkv .webm .avi .wmv .flv .mpg .mpeg .ts .mts .m2ts".split())  # noqa: SIM905
_LIVE = re.compile(r"(rtsps?|rtmps?|rtp|srt|udp|tcp)://|/dev/(video\d|v4l/)", re.IGNORECASE)
_WEB = re.compile(r"https?://[^/]*([^?#]*)", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/]*:[^/]*@|(?:(?<=http://)|(?<=https://))[^/]*@")
_SECRET = re.compile(
    r"((?:pas|pw|secret|token|key|credential|\bsig|\bauth(?!or=))[\w-]*=)[^&]*", re.IGNORECASE
)


class Place(NamedTuple):
    """What a row is about: a whole file, or one frame of it."""

    file: str
    frame: int | None = None
    time: float | None = None

    def __str__(self) -> str:
        frame = "" if self.frame is None else f", frame {self.frame}"
        return self.file + frame + ("" if self.time is None else f" at {self.time:.3f} s")


def name_of(file: str | Path) -> str:
    """Returns a file's name as valid UTF-8, whatever bytes it has."""
    return os.fsencode(file).decode(errors="backslashreplace")


def suffix_of(name: str) -> str:
    return os.path.splitext(_path_in(name))[1].lower()


def is_video(name: str) -> bool:
    return suffix_of(name) in _VIDEOS and not os.path.basename(name).startswith("._")


def is_live(name: str) -> bool:
    """Whether it is a camera or a stream. A web address is one unless it ends as a file's name does."""
    if _WEB.match(name):
        return not (is_video(name) or is_photo(os.path.basename(_path_in(name))))
    return bool(_LIVE.match(name))


def is_web(name: str) -> bool:
    return bool(_WEB.match(name))


def without_secrets(uri: str, live: bool = False) -> str:
    """Drops a URL's login, and hides the values of parameters such as `password` and `token`."""
    if live or is_live(uri):
        # Cameras put passwords anywhere, unescaped. A run has only one, so its name need not tell much.
        return _SECRET.sub(r"\1***", re.sub(r"(?<=://).*@", "", uri).partition("?")[0])
    start, mark, query = _LOGIN.sub("", uri).partition("?")
    return start + mark + _SECRET.sub(r"\1***", query)


def _path_in(name: str) -> str:
    return web[1] if (web := _WEB.match(name)) else name
