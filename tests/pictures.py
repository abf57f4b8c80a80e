"""Pictures for the tests."""

import io
import random

from PIL import Image, ImageDraw, ImageFont

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def noise(seed, size=(40, 28)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def sign(word, size=(400, 200)):
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).text((40, 50), word, "black", ImageFont.load_default(80))
    return picture


def file_of(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
