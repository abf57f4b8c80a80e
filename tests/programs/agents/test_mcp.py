import sys
from pathlib import Path

import pytest

import forkwright as fw
from tests.programs.agents.test_agent import ask, calls, runs_of


def test_an_agent_uses_the_tools_of_a_stdio_server(puppet):
    puppet.say(calls(("price", {"item": "tea"}), ("price", {"item": "gold"})), "3 pounds.")
    with fw.mcp_tools(sys.executable, str(Path(__file__).with_name("shop_server.py"))) as tools:
        assert [(tool.name, tool.description) for tool in tools] == [("price", "The price of an item.")]
        tea, gold = runs_of(puppet.run(ask(tools)))
    assert (tea.result, tea.error) == ("3 pounds", None)
    assert gold.error.startswith("ToolError")
    assert "closed" in runs_of(puppet.run(ask(tools)))[0].error


@pytest.mark.parametrize("command", [["no-such-command"], [sys.executable, "-c", "pass"]])
def test_a_server_that_does_not_start_is_named(command):
    with pytest.raises(fw.ToolError, match=Path(command[0]).name), fw.mcp_tools(*command):
        pass
