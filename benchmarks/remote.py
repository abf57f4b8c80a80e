"""Two jobs on one server, as programs over `fw.connect` and as requests to the OpenAI routes.

usage: python benchmarks/remote.py URL {tree,agent} [--rounds N]

Every run uses new text of the same length, so the prefix cache starts cold for both clients.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import httpx

import forkwright as fw

WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
CALL = {
    "type": "object",
    "properties": {
        "name": {"enum": ["get_weather", "search_orders"]},
        "subject": {"enum": ["Lisbon", "Osaka", "Denver"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["name", "subject", "count"],
    "additionalProperties": False,
}


@fw.program
def tree(s: fw.State, document: str) -> None:
    s += f"{document}\nPlan:" + fw.gen(max_tokens=16, **SAMPLING)
    forks = s.fork(8)
    for index, branch in enumerate(forks):
        branch += f"\nView {index}:" + fw.gen("view", max_tokens=32, **SAMPLING)
    s += f"\n{' '.join(forks.join('view'))}\nConclusion:" + fw.gen(max_tokens=24, **SAMPLING)


@fw.program
def agent(s: fw.State, system: str, script: list[str]) -> None:
    s += fw.system(system)
    for message in script:
        s += fw.user(message) + fw.assistant(fw.gen("call", schema=CALL, temperature=0, max_tokens=200))
        s["call"]  # A real agent waits for each call before it has the next result.


class Requests:
    def __init__(self, url: str) -> None:
        self._http = httpx.Client(base_url=url, timeout=600)
        self._model = self._http.get("/v1/models").json()["data"][0]["id"]

    def tree(self, document: str) -> None:
        trunk = f"{document}\nPlan:"
        trunk += self._complete(trunk, 16)
        views = together(lambda index: self._complete(f"{trunk}\nView {index}:", 32), range(8))
        self._complete(f"{trunk}\n{' '.join(views)}\nConclusion:", 24)

    def agent(self, system: str, script: list[str]) -> None:
        messages = [{"role": "system", "content": system}]
        form = {"type": "json_schema", "json_schema": {"name": "call", "schema": CALL}}
        for message in script:
            messages.append({"role": "user", "content": message})
            body = {"messages": messages, "response_format": form, "temperature": 0, "max_tokens": 200}
            answer = self._post("/v1/chat/completions", body)["message"]["content"]
            messages.append({"role": "assistant", "content": answer})

    def _complete(self, prompt: str, tokens: int) -> str:
        return self._post("/v1/completions", {"prompt": prompt, "max_tokens": tokens, **SAMPLING})["text"]

    def _post(self, route: str, body: dict) -> dict:
        response = self._http.post(route, json={"model": self._model, **body})
        return response.raise_for_status().json()["choices"][0]


def together(work, items) -> list:
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def inputs(job: str, seed: int) -> list[tuple]:
    """A job's inputs. A seed fixes the words, and a fresh number in front prevents cache hits across runs."""
    words = random.Random(seed)

    def prose(length: int) -> str:
        start = words.randrange(len(WORDS) - length)
        return f"{random.randrange(10**5, 10**6)} " + " ".join(WORDS[start : start + length])

    if job == "tree":
        return [(prose(600),) for _ in range(3)]
    system = f"{prose(600)}\nCall get_weather or search_orders, as JSON."
    return [(system, [prose(30) for _ in range(4)]) for _ in range(8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("job", choices=["tree", "agent"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    program, by_requests = (
        {"tree": tree, "agent": agent}[options.job],
        getattr(Requests(options.url), options.job),
    )
    with fw.connect(options.url) as client:
        client.run(agent("Warm up.", ["Ready?"]))
        ways = {"connect": lambda one: client.run(program(*one)), "openai": lambda one: by_requests(*one)}
        seconds = {way: [] for way in ways}
        for seed in range(options.rounds):
            for way, run in ways.items():
                given, start = inputs(options.job, seed), time.perf_counter()
                together(run, given)
                seconds[way].append(time.perf_counter() - start)
    print(
        options.job, *(f"{way} {statistics.median(times):.2f} s" for way, times in seconds.items()), sep="  "
    )


if __name__ == "__main__":
    main()
