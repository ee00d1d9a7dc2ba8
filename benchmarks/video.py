"""`tagserve predict` on an hour of video, against the same frames as JPEG files."""

import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from benchmarks import harness, models


def _write_clip(path: Path, photos: list[Path], size: tuple[int, int], rate: int, minutes: int) -> None:
    """Encodes one minute, which pans over each photo for a while, and repeats its packets."""
    width, height = size
    large = [np.asarray(Image.open(each).convert("RGB").resize((width + 300, height))) for each in photos[:6]]
    with av.open(minute := str(path.with_name("minute.mp4")), "w") as clip:
        stream = clip.add_stream("libx264", rate, {"preset": "veryfast"}, width=width, height=height)
        for at in range(60 * rate):
            scene, moment = divmod(at, 10 * rate)
            left = 30 * moment // rate
            pixels = np.ascontiguousarray(large[scene % len(large)][:, left : left + width])
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        clip.mux(stream.encode(None))
    with av.open(str(path), "w") as clip, av.open(minute) as source:
        stream = clip.add_stream_from_template(source.streams.video[0])
        for number in range(minutes):
            with av.open(minute) as source:
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.dts is not None and packet.time_base:
                        shift = round(60 * number / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        clip.mux(packet)


def _write_files(folder: Path, step: int, minutes: int) -> int:
    (folder / "frames").mkdir()
    with av.open(str(folder / "minute.mp4")) as clip:
        for at, frame in enumerate(clip.decode(video=0)):
            if at % step == 0:
                frame.to_image().save(jpeg := folder / f"{at}.jpg", quality=95)
                for number in range(minutes):
                    (folder / f"frames/{number:03}-{at:04}.jpg").symlink_to(jpeg)
    return len(list((folder / "frames").iterdir()))


def main() -> bool:
    parser = harness.parser(__doc__, rounds=1)
    parser.add_argument("--model", default="mobilenetv2")
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--rate", type=int, default=30, help="the clip's frames a second")
    parser.add_argument("--fps", type=int, default=5, help="how many of them are answered")
    arguments = parser.parse_args()
    serving = harness.tagserve_run(models.folder_of(arguments.model), "--model-name", "m")
    with tempfile.TemporaryDirectory() as scratch, harness.running(serving) as server:
        folder, size = Path(scratch), (arguments.height * 16 // 9, arguments.height)
        photos = models.photos_for(arguments.model, arguments.photos)
        _write_clip(folder / "clip.mp4", photos, size, arguments.rate, arguments.minutes)
        count = _write_files(folder, arguments.rate // arguments.fps, arguments.minutes)
        memory: dict[str, list[float]] = {}

        def rate(source: str) -> float:
            flags = "-o", folder / "a.csv", "--overwrite", "--fps", str(arguments.fps), "--url", server.url
            start, memory[source] = time.perf_counter(), []
            process = psutil.Popen([*harness.TAGSERVE, "predict", "m", folder / source, *flags])
            while process.poll() is None:
                memory[source].append(process.memory_info().rss / 2**20)
                with suppress(psutil.TimeoutExpired):
                    process.wait(0.25)
            assert process.returncode == 0 and (folder / "a.csv").read_text().count("\n") == count + 1
            return count / (time.perf_counter() - start)

        trials = {"files": lambda: rate("frames"), "video": lambda: rate("clip.mp4")}
        rates = harness.in_turns(arguments.rounds, "Frames per second", trials)
    tenth = len(used := memory["clip.mp4"]) // 10
    early, late = max(used[tenth : 2 * tenth]), max(used[-tenth:])
    print(f"Memory for the video, MB: {early:.0f} in the second tenth, {late:.0f} in the last")
    met = harness.verdict("video / files", rates["video"] / rates["files"], at_least=0.85)
    return met & harness.verdict("memory last / early", late / early, at_most=1.1)


if __name__ == "__main__":
    sys.exit(not main())
