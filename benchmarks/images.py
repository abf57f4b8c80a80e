"""Questions about one new image: one, eight as forks, and the same eight through transformers' `generate`.

usage: python benchmarks/images.py [MODEL]

It also gives the largest difference between the two engines' log-probabilities of the generated tokens.
"""

import argparse
import time

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import forkwright as fw

TOKENS = 12
QUESTIONS = [
    f"What is the {each}?" for each in ("shop", "date", "total", "tax", "city", "item", "price", "colour")
]


def receipt(number: int) -> Image.Image:
    picture = Image.new("RGB", (600, 800), "white")
    text = f"Corner Bakery, Leeds\n2025-03-14\nBread {number}.20\nTax 0.50\nTotal {number}.70"
    ImageDraw.Draw(picture).text((40, 40), text, "black", ImageFont.load_default(48), spacing=60)
    return picture


@fw.program
def ask(s: fw.State, picture: Image.Image, questions: list[str]) -> list[fw.Details]:
    forks, image = s.fork(len(questions)), fw.image(picture)
    for branch, question in zip(forks, questions, strict=True):
        branch += fw.user(image, question) + fw.gen(
            "answer", max_tokens=TOKENS, ignore_eos=True, temperature=0
        )
    return [branch.details("answer") for branch in forks]


def with_transformers(name: str, picture: Image.Image) -> tuple[float, list[list[float]]]:
    processor = AutoProcessor.from_pretrained(name)
    model, logprobs = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), []
    began = time.perf_counter()
    for question in QUESTIONS:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        settings = {"max_new_tokens": TOKENS, "eos_token_id": None, "do_sample": False}
        output = model.generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)
        logprobs.append([logits.log_softmax(-1).max().item() for logits in output.logits])
    return time.perf_counter() - began, logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    name, seconds = parser.parse_args().model, []
    with fw.Runtime(name) as runtime:
        runtime.run(ask(Image.new("RGB", (800, 100)), ["Is the encoder loaded?"]))
        for count in (1, len(QUESTIONS)):
            began = time.perf_counter()
            answers = runtime.run(ask(receipt(count), QUESTIONS[:count])).value
            seconds.append(time.perf_counter() - began)
    print(
        f"One question: {seconds[0]:.1f} s. Eight: {seconds[1]:.1f} s. "
        f"{answers[0].usage.prompt_tokens} tokens"
    )
    theirs, expected = with_transformers(name, receipt(len(QUESTIONS)))
    pairs = zip(answers, expected, strict=True)
    difference = max(abs(a - b) for ours, other in pairs for a, b in zip(ours.logprobs, other, strict=True))
    print(
        f"transformers: {theirs:.1f} s, {theirs / seconds[1]:.1f} times as long. Difference: {difference:.4f}"
    )


if __name__ == "__main__":
    main()
