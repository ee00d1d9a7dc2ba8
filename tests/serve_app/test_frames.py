"""The frames of videos and TIFFs."""

import select
import socket
import threading
import time
from contextlib import closing
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image

from serve_app import TagserveError
from serve_app.bulk.files import File, find_files
from serve_app.bulk.photos import photos_in, survey
from serve_app.bulk.video import live_frames
from tests.support.images import opened, pixels
from tests.support.videos import web_folder, write_clip

WIDE = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)


def frames_of(path, fps=None):
    return list(photos_in(File(str(path)), fps))


def failure(photo):
    with pytest.raises(TagserveError) as caught:
        photo.read()
    assert photo.place.frame is None
    return caught.value.message


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.MOV"])
@pytest.mark.parametrize(("fps", "step"), [(None, 1), (30, 1), (100, 1), (5, 6), (0.5, 60)])
def test_frames_have_their_number_their_time_and_their_pixels(tmp_path, name, fps, step):
    photos = frames_of(write_clip(tmp_path / name, map(pixels, range(64))), fps)
    assert [each.place[1:] for each in photos] == [(at, round(at / 30, 3)) for at in range(0, 64, step)]
    np.testing.assert_array_equal(opened(photos[-1].read()), pixels(photos[-1].place.frame))


def test_a_rate_that_varies_is_sampled_by_time(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as clip:
        stream = clip.add_stream("libx264", 100, width=32, height=16)
        for hundredths in (0, 3, 6, 25, 28, 150, 153, 160):
            frame = av.VideoFrame.from_ndarray(WIDE, "rgb24")
            frame.pts = hundredths
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
    places = [each.place[1:] for each in frames_of(tmp_path / "a.mp4", 5)]
    assert places == [(0, 0), (3, 0.25), (5, 1.5), (7, 1.6)]


@pytest.mark.parametrize("turn", [0, 90, 180, -90])
@pytest.mark.parametrize("mirror", [False, True])
def test_a_phone_s_video_comes_out_upright(tmp_path, turn, mirror):
    (photo,) = frames_of(write_clip(tmp_path / "a.mp4", [WIDE], turn=turn, mirror=mirror))
    shown = np.rot90(WIDE, turn // 90)
    np.testing.assert_array_equal(opened(photo.read()), shown[:, ::-1] if mirror else shown)


@pytest.mark.parametrize("space", ["ITU601", "ITU709"])
def test_colours_follow_the_clip_s_own_standard(tmp_path, space):
    colour, standard = (200, 40, 90), av.video.reformatter.Colorspace[space]
    with av.open(str(tmp_path / "a.mp4"), "w") as clip:
        stream = clip.add_stream("libx264", 30, width=32, height=32)
        stream.codec_context.colorspace = standard
        frame = av.VideoFrame.from_image(Image.new("RGB", (32, 32), colour))
        clip.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=standard)) + stream.encode())
    (photo,) = frames_of(tmp_path / "a.mp4")
    np.testing.assert_allclose(opened(photo.read()).getpixel((9, 9)), colour, atol=3)


@pytest.mark.parametrize("sound", [0, 8])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_clip_that_is_cut_short_gives_what_it_has_and_then_an_error(tmp_path, name, sound):
    path = write_clip(tmp_path / name, map(pixels, range(150)), sound=sound, movflags="faststart")
    assert [each.place.frame for each in frames_of(path)] == list(range(150))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *good, last = frames_of(path)
    assert 50 < len(good) < 90 and failure(last).startswith("The video")


def test_after_damage_only_sound_frames_are_answered(tmp_path):
    path = write_clip(tmp_path / "a.mp4", map(pixels, range(150)))
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    path.write_bytes(data)
    *good, last = frames_of(path, 5)
    assert "damaged" in failure(last) and 20 <= len(good) < 25 and good[-1].place[1:] == (144, 4.8)
    for photo in good:
        np.testing.assert_array_equal(opened(photo.read()), pixels(photo.place.frame))


def test_hls_frames_come_no_sooner_than_their_time(tmp_path):
    write_clip(tmp_path / "a.m3u8", map(pixels, range(30)), codec="libx264")
    with (
        web_folder(tmp_path) as url,
        closing(live_frames(f"{url}/a.m3u8", None, threading.Event(), print)) as live,
    ):
        start, (*_, last) = time.time(), islice(live, 16)
    assert last.place.frame == 15 and last.place.time - start >= 0.49


def test_what_is_no_clip_is_one_bad_file_and_fetches_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for content in ("", "junk", playlist):
            (tmp_path / "a.mp4").write_text(content)
            (photo,) = frames_of(tmp_path / "a.mp4")
            assert "can't be read" in failure(photo)
        assert select.select([bait], [], [], 0)[0] == []
    assert "No such file" in failure(*frames_of(tmp_path / "gone.mp4"))


def test_a_tiff_s_pages_are_frames_but_its_thumbnail_is_not(tmp_path):
    first, *rest = (Image.fromarray(pixels(seed)) for seed in range(3))
    first.save(tmp_path / "pages.tif", save_all=True, append_images=rest)
    photos = frames_of(tmp_path / "pages.tif")
    assert [each.place[1:] for each in photos] == [(0, None), (1, None), (2, None)]
    np.testing.assert_array_equal([opened(each.read()) for each in photos], list(map(pixels, range(3))))
    large = first.resize((256, 256), Image.Resampling.BICUBIC)
    large.save(tmp_path / "pyramid.tif", save_all=True, append_images=[large.resize((64, 64))])
    (whole,) = frames_of(tmp_path / "pyramid.tif")
    assert whole.place.frame is None and whole.read() == (tmp_path / "pyramid.tif").read_bytes()


def test_photos_alone_need_no_columns_for_frames(tmp_path):
    Image.fromarray(WIDE).save(tmp_path / "a.tif")
    write_clip(tmp_path / "b.mov", [WIDE])
    (tmp_path / "._b.mov").write_text("what a Mac leaves")
    assert survey(find_files([tmp_path])) == survey(find_files([tmp_path / "*"])) == (1, False)
    assert survey(find_files([tmp_path], videos=True)) == (2, True)
    assert survey(find_files([tmp_path / "*.mov"])) == (1, True)
