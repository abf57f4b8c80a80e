"""Many questions about one input: as one `/v1/decisions` request, and as chat requests to another server.

usage: python benchmarks/decisions.py URL PEER_URL [--questions 100] [--words 1850] [--peer-concurrency 1]

Each chat request asks for one token. The first goes alone, so that the others find the input cached.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import httpx

WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]


def post(url: str, route: str, body: dict[str, Any]) -> Any:
    return httpx.post(f"{url}/v1/{route}", json=body, timeout=None).raise_for_status().json()


def as_decision(url: str, text: str, questions: list[str]) -> str:
    asked = [{"type": "predicate", "instructions": question} for question in questions]
    usage = post(url, "decisions", {"input": text, "questions": asked})["usage"]
    return f"{usage['input_tokens']} tokens in all"


def as_chats(url: str, text: str, questions: list[str], concurrency: int) -> str:
    def ask(question: str) -> Any:
        messages = [{"role": "user", "content": f"{text}\n\n{question}\nAnswer yes or no."}]
        return post(url, "chat/completions", {"messages": messages, "max_tokens": 1, "temperature": 0})

    first = ask(questions[0])
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(ask, questions[1:]))
    return f"{first['usage']['prompt_tokens']} tokens in the first"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("peer_url")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--words", type=int, default=1850)
    parser.add_argument("--peer-concurrency", type=int, default=1)
    arguments = parser.parse_args()
    start = random.randrange(len(WORDS) - arguments.words)
    text = " ".join(WORDS[start : start + arguments.words])
    questions = [
        f"Does the text mention {word}?" for word in random.sample(sorted(set(WORDS)), arguments.questions)
    ]
    began = time.perf_counter()
    print("decisions:", as_decision(arguments.url, text, questions), end=", ")
    print(f"{(ours := time.perf_counter() - began):.1f} s")
    began = time.perf_counter()
    print("chat:", as_chats(arguments.peer_url, text, questions, arguments.peer_concurrency), end=", ")
    print(f"{(theirs := time.perf_counter() - began):.1f} s, {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
