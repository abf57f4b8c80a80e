"""An agent that answers questions over a SQLite file, through tools.

python examples/sqlite_agent.py [MODEL]
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import forkwright as fw

SHOP = """
CREATE TABLE products (name TEXT, price REAL, stock INTEGER);
INSERT INTO products VALUES
    ('kettle', 34.5, 17), ('toaster', 28.0, 42), ('blender', 61.25, 8),
    ('lamp', 19.99, 53), ('radio', 47.0, 26);
CREATE TABLE customers (name TEXT, city TEXT);
INSERT INTO customers VALUES
    ('Ana', 'Lisbon'), ('Wei', 'Perth'), ('Omar', 'Tromso'), ('Lena', 'Krakow'), ('Tom', 'Denver');
CREATE TABLE orders (number INTEGER, customer TEXT, product TEXT, status TEXT);
INSERT INTO orders VALUES
    (101, 'Ana', 'lamp', 'shipped'), (102, 'Wei', 'radio', 'cancelled'), (103, 'Omar', 'kettle', 'delivered'),
    (104, 'Lena', 'blender', 'pending'), (105, 'Tom', 'toaster', 'returned');
"""


def open_shop(folder: str) -> list[fw.Tool]:
    """Make the database, and the tools that read it."""
    path = Path(folder, "shop.db")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(SHOP)

    def row(query: str, key: object) -> dict:
        with closing(sqlite3.connect(path)) as database:
            database.row_factory = sqlite3.Row
            if found := database.execute(query, [key]).fetchone():
                return dict(found)
        raise LookupError(f"nothing is listed under {key!r}")

    @fw.tool
    def get_product(name: str) -> dict:
        """Get a product's price in dollars, and how many are in stock."""
        return row("SELECT * FROM products WHERE ? LIKE name || '%'", name)

    @fw.tool
    def get_customer(name: str) -> dict:
        """Get the city where a customer lives."""
        return row("SELECT * FROM customers WHERE name LIKE ?", name)

    @fw.tool
    def get_order(number: int) -> dict:
        """Get an order's customer, product and status."""
        return row("SELECT * FROM orders WHERE number = ?", number)

    return [get_product, get_customer, get_order]


@fw.program
def ask(s: fw.State, question: str, tools: list[fw.Tool]) -> str:
    s += fw.system("You answer questions about a shop from its database.", tools=tools)
    s += fw.user(question)
    s += fw.agent("answer", tools, max_steps=3, max_tokens=100)
    return s["answer"]


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    with tempfile.TemporaryDirectory() as folder, fw.Runtime(model) as runtime:
        tools = open_shop(folder)
        for question in ["How much does the blender cost?", "What is the status of order 103?"]:
            result = runtime.run(ask(question, tools), temperature=0)
            print(question)
            for step in result.details("answer").steps:
                for call in step.calls:
                    print(f"  {call.name}({call.arguments}) -> {call.error or call.result}")
            print(f"  {result.value}")


if __name__ == "__main__":
    main(*sys.argv[1:])
