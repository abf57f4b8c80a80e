import json
import shlex
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from typer.testing import CliRunner

import forkwright as fw
from forkwright.cli import app
from tests.server.support import KEY, NO_THOUGHT, THOUGHT, call

SHOP = shlex.join([sys.executable, str(Path(__file__).parents[1] / "programs/agents/shop_server.py")])


@pytest.fixture
def chat(thinker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thinker.say(f"{THOUGHT}One.", f"{THOUGHT}Two.", f"{THOUGHT}Three.")

    def run(lines, *flags, url=thinker.url):
        return CliRunner().invoke(app, ["chat", "--url", url, "--api-key", KEY, *flags], input=lines)

    return run


def saved(path="talk.json"):
    return [message["content"] for message in json.loads(Path(path).read_text())["messages"]]


def test_a_pipe_gets_only_the_replies(chat):
    outcome = chat("\ufeffHello\r\n\r\nAgain\r\n", "--system", "Be brief.", "--save", "talk.json")
    assert (outcome.exit_code, outcome.stdout) == (0, "One.\nTwo.\n")
    assert outcome.stderr.count("Hm, so.") == outcome.stderr.count(" cached ") == 2
    assert saved() == ["Be brief.", "Hello", "One.", "Again", "Two."]


def test_a_prompt_makes_one_message_of_piped_text(chat):
    assert chat("/new\nis text here\n", "-p", "Sum up.", "--save", "talk.json").stdout == "One.\n"
    assert saved() == ["/new\nis text here\n\nSum up.", "One."]


def test_branches_are_kept_apart(chat):
    chat(
        "a\nb\n/fork other\n/back\n//c\n/retry\n/save other.json\n"
        "/switch main\n/etc/hosts?\n/save talk.json\n"
    )
    assert saved("other.json") == ["a", "One.", "/c", "Two."]
    assert saved() == ["a", "One.", "b", "Two.", "/etc/hosts?", "Three."]


def test_saving_loses_no_chat_and_no_branch(chat):
    for lines in ("a\r", "/fork\nb\n", "/fork\n// c\n"):
        assert chat(lines, "--resume", "talk.json", "--save", "talk.json").exit_code == 0
    assert "exists" in str(chat("d\n", "--save", "talk.json").exception)
    assert [saved(f"talk{name}.json")[::2] for name in ("", ".1", ".2")] == [["a"], ["a", "b"], ["a", "// c"]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_pipe_in_another_encoding_is_refused(chat, encoding):
    assert "not UTF-8" in str(chat("café\n".encode(encoding)).exception)


def test_a_saved_chat_resumes_only_on_its_model(chat, server_url):
    chat("a\n/save talk.json\n")
    assert chat("b\n", "--resume", "talk.json").stdout == "Two.\n"
    assert isinstance(chat("b\n", "--resume", "talk.json", url=server_url).exception, fw.ModelError)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("/frok", "no command /frok"),
        ("/back 3", "has 1 of your messages"),
        ("/switch other", "no branch 'other'"),
        ("/load nothing.json", "nothing.json"),
        ("/load ~talk.json", "~talk.json"),
        ("/image nothing.png", "nothing.png"),
        ("/schema nothing.json", "nothing.json"),
        ("word " * 9000, "too long"),
    ],
    ids=lambda text: text[:8],
)
def test_a_mistake_loses_nothing(chat, line, complaint):
    outcome = chat(f"a\n{line}\nb\n")
    assert (outcome.exit_code, outcome.stdout) == (1, "One.\nTwo.\n")
    assert complaint in outcome.stderr


def test_a_real_model_obeys_the_schema_and_finds_its_turns_cached(chat, server_url):
    Path("schema.json").write_text(
        '{"properties": {"n": {"enum": [1, 2]}}, "type": "object", "required": ["n"]}'
    )
    outcome = chat("Pick one.\nAgain.\n", "--schema", "schema.json", url=server_url)
    assert [json.loads(line)["n"] in (1, 2) for line in outcome.stdout.splitlines()] == [True, True]
    first, second = (line.split() for line in outcome.stderr.splitlines())
    assert int(second[3]) >= int(first[0])


def test_a_pipe_cannot_approve_tools(thinker):
    thinker.say(NO_THOUGHT + call("price", item="tea"), f"{NO_THOUGHT}Done.")
    command = [
        sys.executable,
        "-m",
        "forkwright",
        "chat",
        "--url",
        thinker.url,
        "--api-key",
        KEY,
        "--mcp",
        SHOP,
    ]
    assert (
        "was not approved"
        in subprocess.run(command, input="Tea?\ny\n", capture_output=True, text=True).stderr
    )


def test_at_a_terminal(thinker, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    command = ["-m", "forkwright", "chat", "--url", thinker.url, "--api-key", KEY, "--mcp", SHOP]
    thinker.say(
        NO_THOUGHT + call("price", item="tea"), f"{NO_THOUGHT}\x1b[2JDone.", NO_THOUGHT + "On " * 2000
    )
    with pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120) as terminal:
        for seen, typed in [
            (">", "ea?\x01T\r"),
            ("Run it", "y\r"),
            ("3 pounds", ""),
            ("\ufffd[2JDone.", ""),
            (">", "Go on.\r"),
            ("On On", "\x03"),
            ("Stopped.", ""),
            (">", "\x1b[A"),
            ("Go on.", "\x15\x04"),
        ]:
            terminal.expect_exact(seen)
            terminal.send(typed)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
    assert "+Tea?" in (tmp_path / "forkwright/history").read_text()
