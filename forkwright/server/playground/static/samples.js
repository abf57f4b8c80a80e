// Jobs to start from.

const QUOTE = '"type": "string", "format": "quote"';

export const SAMPLES = [
  {
    name: "Invoice",
    text: `Cobalt Joinery Ltd
Invoice no. CJ-2291

Dear Ms Okafor,

Thank you for your order of two oak bookcases. The total is 1480.50 euros, delivery included. Please pay by 14 March 2026.`,
    schema: `{
  "type": "object",
  "properties": {
    "company": {${QUOTE}},
    "invoice_number": {${QUOTE}},
    "goods": {${QUOTE}},
    "total": {"type": "number"},
    "currency": {"enum": ["EUR", "GBP", "USD"]},
    "due": {"type": "string", "format": "date"}
  },
  "required": ["company", "invoice_number", "goods", "total", "currency", "due"]
}`,
  },
  {
    name: "Support ticket",
    text: "I was charged twice for order 88213 on Monday, and nobody has answered my emails. I want my money back today.",
    schema: `{
  "type": "object",
  "properties": {
    "topic": {"enum": ["billing", "shipping", "other"]},
    "order_number": {"type": "integer"},
    "complaint": {${QUOTE}},
    "wants_refund": {"type": "boolean"}
  },
  "required": ["topic", "order_number", "complaint", "wants_refund"]
}`,
  },
  {
    name: "Ingredients",
    text: "For the pancakes, whisk 200 g of flour with 300 g of milk. Fry them in 20 g of butter.",
    schema: `{
  "type": "array",
  "items": {
    "type": "object",
    "properties": {
      "ingredient": {${QUOTE}},
      "grams": {"type": "integer"}
    },
    "required": ["ingredient", "grams"]
  },
  "maxItems": 8
}`,
  },
];

export const SAMPLE_TOOLS = `[{"type": "function", "function": {
  "name": "get_weather",
  "description": "The current weather in a city.",
  "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
}}]`;
