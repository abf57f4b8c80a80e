"""Steps and field accuracy of an eight-field record, with and without fast-forward.

python benchmarks/fast_forward.py [MODEL [NOTES]]
"""

import random
import sys
from typing import Literal

from pydantic import BaseModel, Field

import forkwright as fw

PAYMENTS = {
    "credit_card": "credit card",
    "bank_transfer": "bank transfer",
    "cash_on_delivery": "cash on delivery",
}
MOODS = {
    "positive": "Your service is wonderful.",
    "neutral": "That is all.",
    "negative": "I am very unhappy with you.",
}


class Order(BaseModel):
    customer_name: str = Field(max_length=24)
    delivery_city: str = Field(max_length=16)
    product_description: str = Field(max_length=24)
    quantity_ordered: int = Field(ge=1, le=99)
    total_price_dollars: int = Field(ge=1, le=9999)
    payment_method: Literal["credit_card", "bank_transfer", "cash_on_delivery"]
    is_express_shipping: bool
    customer_sentiment: Literal["positive", "neutral", "negative"]


def random_order(rng: random.Random) -> Order:
    return Order(
        customer_name=rng.choice(["Ines Costa", "Raj Patel", "Yuki Mori", "Sam Boyd", "Eva Novak"]),
        delivery_city=rng.choice(["Quito", "Leeds", "Hanoi", "Tampa", "Accra", "Bergen"]),
        product_description=rng.choice(["garden hose", "desk lamp", "wool blanket", "chess set"]),
        quantity_ordered=rng.randint(2, 30),
        total_price_dollars=rng.randint(40, 2000),
        payment_method=rng.choice(list(PAYMENTS)),
        is_express_shipping=rng.random() < 0.5,
        customer_sentiment=rng.choice(list(MOODS)),
    )


@fw.program
def extract(s: fw.State, order: Order) -> Order:
    s += fw.system("Extract the customer's order as JSON.")
    s += fw.user(
        f"This is {order.customer_name}. "
        f"I ordered {order.quantity_ordered} of your {order.product_description} "
        f"for {order.total_price_dollars} dollars, paid by {PAYMENTS[order.payment_method]}. Send it to "
        f"{order.delivery_city} by {'express' if order.is_express_shipping else 'standard'} shipping. "
        f"{MOODS[order.customer_sentiment]}"
    )
    s += fw.assistant(fw.gen("order", schema=Order))
    return s["order"]


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", notes: str = "40") -> None:
    rng = random.Random(0)
    orders = [random_order(rng) for _ in range(int(notes))]
    for fast_forward in (False, True):
        with fw.Runtime(model, fast_forward=fast_forward, draft=None) as runtime:
            runtime.run(extract(orders[0]), temperature=0)
            steps = runtime.stats().steps
            results = list(runtime.map(map(extract, orders), temperature=0, logprobs=False))
        right = sum(
            str(expected).lower() == str(getattr(result.value, name)).lower()
            for order, result in zip(orders, results, strict=True)
            for name, expected in order
        )
        print(f"fast_forward={fast_forward}: {steps} steps, {right} of {8 * len(orders)} fields right")


if __name__ == "__main__":
    main(*sys.argv[1:])
