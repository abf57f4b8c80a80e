"""Draws receipts, reads each into a pydantic model, and reports the share of fields that are right."""

import random
import sys
from datetime import date
from typing import Literal

from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel, Field

import forkwright as fw

SHOPS = ["Corner Bakery", "Green Grocer", "Harbour Cafe", "Maple Books", "Sunny Market"]
GOODS = ["Bread", "Apples", "Coffee", "Notebook", "Cheese", "Juice"]


class Receipt(BaseModel):
    shop: str = Field(max_length=30)
    date: date
    total: float = Field(ge=0, le=1000)
    payment: Literal["cash", "card"]


def draw(rng: random.Random) -> tuple[Image.Image, Receipt]:
    prices = {name: rng.randint(100, 1500) / 100 for name in rng.sample(GOODS, 3)}
    receipt = Receipt(
        shop=rng.choice(SHOPS),
        date=date(2025, rng.randint(1, 12), rng.randint(1, 28)),
        total=round(sum(prices.values()), 2),
        payment=rng.choice(["cash", "card"]),
    )
    lines = [
        (receipt.shop, ""),
        (f"Date: {receipt.date}", ""),
        *((name, f"{price:.2f}") for name, price in prices.items()),
    ]
    lines += [("TOTAL", f"{receipt.total:.2f}"), (f"Paid by {receipt.payment}", "")]
    picture, font = Image.new("RGB", (420, 420), "ivory"), ImageFont.load_default(28)
    for row, (left, right) in enumerate(lines):
        ImageDraw.Draw(picture).text((30, 30 + 52 * row), left, "black", font)
        ImageDraw.Draw(picture).text((390, 30 + 52 * row), right, "black", font, anchor="ra")
    return picture.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="grey"), receipt


def main(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct", receipts: str = "20") -> None:
    rng, read, count = random.Random(0), fw.extract(Receipt), int(receipts)
    pictures, truths = zip(*(draw(rng) for _ in range(count)), strict=True)
    right = 0
    with fw.Runtime(model, max_image_side=512) as runtime:
        for truth, result in zip(truths, runtime.map(read(fw.image(each)) for each in pictures), strict=True):
            print(result.error or result.value)
            right += sum(getattr(result.value, name, None) == value for name, value in truth)
    print(f"{right / (count * len(Receipt.model_fields)):.0%} of the fields are right")


if __name__ == "__main__":
    main(*sys.argv[1:])
