import pytest

import forkwright as fw

HOSTILE = '<img src=x onerror="document.title=1"></span><script>document.title=2</script>{{ 7 * 7 }}'


@fw.tool
def echo() -> str:
    return HOSTILE


@fw.program
def survey(s):
    s += fw.user(HOSTILE)
    forks = s.fork(2)
    forks[0] += fw.assistant(fw.select(HOSTILE, ["yes", HOSTILE]))
    forks[1] += fw.assistant(fw.gen("form", schema={"const": {"favourite_colour": "blue"}}))
    inner = forks[1].fork(1)
    inner += fw.gen("long", regex="a{99}", max_tokens=1)
    inner.join("long", return_errors=True)
    s += fw.agent(
        "answer", [echo], tool_choice="required", parallel_tool_calls=False, max_steps=2, max_tokens=30
    )


@pytest.fixture(scope="module")
def result(shared_runtime):
    return shared_runtime.run(survey(), seed=1, cache_salt="trace")


def test_the_spans_account_for_the_tokens(result):
    spans = [span for activity in result.trace._activities for span in activity.spans]
    assert sum(span.tokens for span in spans if span.origin == "forced") >= result.usage.forced_tokens > 0
    assert {span.origin for span in spans} == {"cached", "computed", "sampled", "forced", "selected"}


def test_a_remote_run_has_a_trace_too(server_url):
    with fw.connect(server_url) as client:
        assert 'class="forced"' in client.run(survey(), seed=1).trace.html()


@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_browser_shows_the_tree_and_keeps_text_as_text(result, browser, tmp_path, in_notebook):
    page = tmp_path / "trace.html"
    page.write_text(result.trace._repr_html_() if in_notebook else result.trace.html(), encoding="utf-8-sig")
    browser.get(page.as_uri())
    if in_notebook:
        browser.switch_to.frame(0)

    def texts(selector):
        return [element.text for element in browser.find_elements("css selector", selector)]

    assert texts("summary") == ["trunk", "branch 0", "branch 1", "branch 1.0"]
    assert not texts("img, script")
    for selector in (".computed", ".option", ".heading", ".note"):
        assert any(HOSTILE in text for text in texts(selector))
    assert "max_tokens=1" in texts(".error")[0]
    assert len(texts(".lane")) == 6
