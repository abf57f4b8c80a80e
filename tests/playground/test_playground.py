import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from selenium.webdriver import Keys

from tests.polling import eventually
from tests.puppet import serving_in_process
from tests.server.support import KEY, NO_THOUGHT, THOUGHT, call, record
from tests.serving import serving

MARKUP = '<img src=x onerror="document.title=1"></div><script>document.title=2</script>'
QUOTE = {"type": "string", "format": "quote"}


@pytest.fixture(scope="module")
def puppet_url(thinker):
    with serving_in_process(thinker) as url:
        yield url


def extract(page, text, schema):
    page.type("#source", text)
    page.type("#schema", schema if isinstance(schema, str) else json.dumps(schema, indent=1))
    page("#schema").send_keys(Keys.CONTROL, Keys.ENTER)


def say(page, text):
    page.type("#message", text)
    page("#message").send_keys(Keys.ENTER)


def test_the_first_sample_runs_as_it_is(page, server_url):
    page.open(server_url, "").click("#extract-form .run")
    page.shows("#extract-form .status", "tokens in")
    assert page.texts(".field label") == json.loads(page.texts("#schema")[0])["required"]
    assert len(page.all(".field meter")) == 6


def test_a_value_is_corrected_kept_and_exported(page, thinker, puppet_url, tmp_path):
    thinker.say(NO_THOUGHT + '{"who": "Ada", "ids": [12345678901234567891, 2]}')
    text = f"🙂🙂 Ada Byron {MARKUP}"
    page.open(puppet_url, "extract")
    extract(page, text, record(who=QUOTE, ids={"type": "array", "items": {"type": "integer"}}))
    page.shows("#confidence")
    page.click("#field-0")
    assert page.texts("#source-box mark.active") == ["Ada"]
    page.type("#field-0", "Lovelace")
    page.type("#field-2", "2.5")
    assert page.texts(".field .error") == [
        "A quote must stand in the document.",
        "This must be a whole number.",
    ]
    assert not page("#keep").is_enabled()
    page.type("#field-0", "Ada Byron")
    page.type("#field-2", "3")
    page.driver.refresh()
    page.click("#keep")
    page.driver.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    page.click("#export")
    exported = eventually(
        lambda: [path.read_text() for path in tmp_path.glob("*.jsonl") if path.stat().st_size]
    )
    assert json.loads(exported[0]) == {
        "text": text,
        "value": {"who": "Ada Byron", "ids": [12345678901234567891, 3]},
    }
    assert not page.all("main script, main img")


def test_a_correction_keeps_within_bounds_and_two_tabs_share_their_examples(page, thinker, puppet_url):
    thinker.say(NO_THOUGHT + '{"age": 36, "born": "1815-12-10"}')
    schema = record(age={"type": "integer", "maximum": 120}, born={"type": "string", "format": "date"})
    extract(page.open(puppet_url, "extract"), "Ada", schema)
    page.shows("#confidence")
    first = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")
    page.driver.get(f"{puppet_url}/#extract")
    extract(page, "Bob", schema)
    page.shows("#extract-form .status", "tokens in")
    page.click("#keep")
    page.driver.switch_to.window(first)
    page.click("#keep")
    assert page.texts("#example-count") == ["2"]
    page.type("#field-0", "999")
    page.type("#field-1", "10/12/1815")
    assert page.texts(".field .error") == ["This must be at most 120.", "This must be a date, as YYYY-MM-DD."]
    extract(page, "Ada", {"name": "string"})
    assert page.shows("#schema-error", "allows any value")


@pytest.mark.parametrize("language", ["python", "curl", "command"])
def test_a_copied_job_runs(page, server_url, tmp_path, language):
    page.open(server_url, "extract")
    extract(page, 'END\nIt\'s "true": `touch a` $(touch b) \\', record(word={"enum": ["true", None]}))
    page.shows("#confidence")
    page.click("#keep")
    page.click("#snippet-box summary")
    page.click(f"#language [value={language}]")
    outcome = subprocess.run(
        [sys.executable if language == "python" else "sh", "-c", page.shows("#snippet")],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert "word" in outcome.stdout, outcome
    assert {path.name for path in tmp_path.iterdir()} <= {"schema.json", "examples.jsonl"}


@pytest.mark.parametrize(
    ("schema", "marked"),
    [('{"properties": {"n":\n{"type": "intger"}}}', '"type"'), ('{\n"type" "object"}', '"')],
)
def test_a_refused_schema_is_marked_where_it_is_wrong(page, puppet_url, schema, marked):
    extract(page.open(puppet_url, "extract"), "Text.", schema)
    assert page.shows("#schema-error").startswith("Line 2: ")
    assert page.texts(".code mark.active") == [marked]


def test_a_picture_is_sent_and_its_refusal_stands_beside_it(page, server_url, tmp_path):
    from PIL import Image

    Image.effect_noise((2500, 1000), 64).save(tmp_path / "scan.png")
    page.open(server_url, "extract")("#source-picture input").send_keys(str(tmp_path / "scan.png"))
    assert page("#source-preview img").get_attribute("src").startswith("data:image/jpeg")
    page.click("#extract-form .run")
    assert "image" in page.shows("#source-error")


def test_chat_shows_reasoning_and_calls_apart(page, thinker, puppet_url):
    thinker.say(THOUGHT + call("get_weather", city="Oslo"), NO_THOUGHT + MARKUP)
    page.open(puppet_url, "chat").click("#chat-view summary")
    page.click("#sample-tool")
    say(page, MARKUP)
    page.shows("#chat-form .status", "tokens in")
    say(page, "Rain")
    page.shows(".assistant", MARKUP)
    eventually(page("#chat-form .run").is_displayed)
    page.driver.refresh()
    assert page.shows(".reasoning .text").strip() == "Hm, so."
    assert page.texts(".call") == ['get_weather({"city": "Oslo"})']
    assert [text for text in page.texts(".message > .text") if text] == [MARKUP, "→ Rain", MARKUP]
    assert not page.all("main script, main img")


def test_a_stopped_stream_keeps_its_text_and_frees_the_server(page, thinker, puppet_url):
    thinker.say(NO_THOUGHT + "On " * 3000)
    say(page.open(puppet_url, "chat"), "Go.")
    page.shows(".assistant", "On On")
    page("#message").send_keys(Keys.ESCAPE)
    page.shows("#chat-form .status", "Stopped")
    assert page.shows(".assistant").count("On") < 2000
    eventually(lambda: thinker.stats().pages_in_use == 0)


def test_a_program_shows_its_branches_and_then_its_trace(page, server_url):
    page.open(server_url, "programs")("#program [value=review]").click()
    page.click("#program-form .run")
    assert "needs the argument 'essay'" in page.shows("#arguments .error")
    page.type("#argument-essay", MARKUP)
    page.click("#program-form .run")
    assert json.loads(page.shows("#result", "score"))["tone"] in ("warm", "cold")
    page.driver.refresh()
    assert page.texts(".branch > h2") == ["trunk", "branch 0", "branch 1", "branch 2"]
    assert len({branch.rect["y"] for branch in page.all(".fork > .branch")}) == 1
    page.driver.switch_to.frame(page("#trace iframe"))
    page.driver.switch_to.frame(page("iframe"))
    assert page("h1").text == "review"
    assert page(".fork").value_of_css_property("display") == "grid"


def test_a_wrong_key_is_asked_for_again(page, thinker):
    eventually(page.open(thinker.url, "chat")("#key").is_displayed)
    page("#key").send_keys("wröng", Keys.ENTER)
    page.shows("#key-error", "refused")
    page.type("#key", KEY)
    page("#key").send_keys(Keys.ENTER)
    page.shows("#model", "puppet")
    assert not page("#key").is_displayed()


def test_a_server_that_goes_away_loses_no_work(page, model_name):
    with serving(model_name, "--kv-cache-tokens", "4096") as (process, url):
        page.open(url, "extract")
        extract(page, "Text.", {"type": "array", "items": {"type": "integer"}, "minItems": 300})
        page(".field")
        process.kill()
        page.shows("#extract-error", "was lost")
    assert page("#offline").is_displayed()
    page.click("[href='#chat']")
    say(page, "Hello?")
    page.shows("#chat-error", "was lost")
    assert page.texts("#message") == ["Hello?"]


@pytest.mark.parametrize("view", ["extract", "chat", "programs"])
def test_a_narrow_window_needs_no_sideways_scrolling(page, server_url, view):
    metrics = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    page.open(server_url, view).shows("#model")
    assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 360


def test_it_needs_no_key_has_a_strict_policy_and_can_be_turned_off(thinker):
    assert (
        "default-src 'none'; script-src 'self';" in httpx.get(thinker.url).headers["content-security-policy"]
    )
    assert httpx.get(f"{thinker.url}/playground/other.js").status_code == 401
    with serving_in_process(thinker, has_playground=False) as url:
        assert httpx.get(url).status_code == 404
