"""PaddleOCR's text detector and recogniser, as RapidOCR packs them, and a page for them to read."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

# Without their dependencies, one of which would replace our build of OpenCV.
_PACKAGES = ["--no-deps", "--ignore-requires-python", "rapidocr-onnxruntime==1.4.4", "pyclipper", "shapely"]
_SETTINGS = {
    "det": "image: {size: [960, 736], resize: pad, pad_color: white, color: bgr, scale: -1..1}\n"
    "output: {layout: db}\n",
    "rec": "image: {size: [48, any], color: bgr, scale: -1..1, filter: opencv-bilinear}\n"
    "output: {kind: text, blank: 0}\n",
}
_LINES = """\
Delivery note 20417
Order placed on 14 March
Twelve boxes of green tea
Three crates of oranges
Forty metres of rope
Two ladders and a bucket
Seven jars of dark honey
A dozen brass hinges
Five sacks of brown rice
Nine tins of white paint
Sixteen wooden spoons
Eight packets of seeds
One barrel of vinegar
Thirty sheets of card
Four rolls of copper wire
Total weight 386 kg
Keep away from frost
Count the goods at once
Report damage in a week
Thank you for your order"""


def install_rapidocr(folder: Path) -> None:
    if not folder.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", folder, *_PACKAGES], check=True
        )


def open_rapidocr(folder: Path, threads: int = -1) -> Callable[[bytes], list[str]]:
    """Its own pipeline, without the model that turns lines over, which ours lacks too."""
    sys.path.append(str(folder))
    from rapidocr_onnxruntime import RapidOCR

    engine = RapidOCR(use_cls=False, intra_op_num_threads=threads, inter_op_num_threads=threads)
    return lambda file: [text for _, text, _ in engine(file)[0]]


def write_ocr(rapidocr: Path, models: Path) -> None:
    """The pipeline `ocr`."""
    models.mkdir(exist_ok=True)
    for tag, settings in _SETTINGS.items():
        shutil.copyfile(next(rapidocr.rglob(f"ch_PP-OCRv4_{tag}_infer.onnx")), models / f"{tag}.onnx")
        (models / f"{tag}.yaml").write_text(settings)
    (models / "ocr.yaml").write_text("steps: [{model: det}, crop, {model: rec}]\n")


def rendered_page() -> tuple[Image.Image, list[str]]:
    """With its lines, of which every fourth is tilted."""
    page, font, lines = Image.new("RGB", (736, 960), "white"), ImageFont.load_default(22), _LINES.splitlines()
    for row, line in enumerate(lines):
        ink = Image.new("L", (round(font.getlength(line)) + 4, 30))
        ImageDraw.Draw(ink).text((2, 2), line, 255, font)
        ink = ink.rotate((0, 0, 0, 5, 0, 0, 0, -5)[row % 8], Image.Resampling.BICUBIC, expand=True)
        page.paste("black", (60 + 25 * (row % 5), 45 * row + 50 - ink.height // 2), ink)
    return page, lines
