"""Clips whose frames are known exactly, and a camera on loopback."""

import base64
import socketserver
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np

from tests.support.images import encoded

LOGIN = "me:hunter2"


def write_clip(path, frames, rate=30, codec="libx264rgb", turn=0, mirror=False, sound=0, **options):
    """By default it loses nothing. A player turns it anticlockwise by `turn`, and then mirrors it.

    `sound` is the seconds of silence beside it.
    """
    with av.open(str(path), "w", options=options) as clip:
        lossless = codec == "libx264rgb"
        stream = clip.add_stream(
            codec, rate, {"crf": "0" if lossless else "18", "preset": "ultrafast", "g": "30"}
        )
        stream.pix_fmt = "rgb24" if lossless else "yuv420p"
        if turn or mirror:
            stream.set_display_rotation(turn, hflip=mirror)
        voice, spoken = sound and clip.add_stream("aac", 8000, layout="mono"), 0

        def speak(until):
            nonlocal spoken
            while spoken < 8000 * min(until, sound):
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
                silence.sample_rate, silence.pts, spoken = 8000, spoken, spoken + 1024
                clip.mux(voice.encode(silence))

        for at, frame in enumerate(frames):
            if not at:
                stream.height, stream.width = frame.shape[:2]
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
            speak(at / rate)
        speak(sound)
        clip.mux(stream.encode())
    return path


@contextmanager
def web_folder(folder, port=0):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def camera(frames, rate=50):
    """Motion JPEG behind a login, as IP cameras send it. It hangs up after the last of `frames`."""
    jpegs, stop = [encoded(frame, "JPEG") for frame in frames], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
            self.send_response(200 if is_known else 401)
            self.send_header("www-authenticate", 'Basic realm="camera"')
            self.send_header("content-type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            server.calls += is_known
            with suppress(OSError):
                for jpeg in jpegs * is_known:
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(head.encode() + jpeg + b"\r\n")
                    if stop.wait(1 / rate):
                        return

        def log_message(self, *arguments):
            pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.address = 0, f"127.0.0.1:{server.server_address[1]}/video"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            stop.set()
            server.shutdown()
