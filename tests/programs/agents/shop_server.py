"""A real MCP server, which the tests start."""

from mcp.server import MCPServer

server = MCPServer("shop")


@server.tool()
def price(item: str) -> str:
    """The price of an item."""
    return {"tea": "3 pounds"}[item]


if __name__ == "__main__":
    server.run()
