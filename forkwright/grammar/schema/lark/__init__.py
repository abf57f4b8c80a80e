"""Serializes the schema graph as a grammar in llguidance's Lark syntax.

llguidance can compile a JSON Schema itself, but that grammar has one spelling for most values: it fixes the
order of keys, and lacks most `\\u` escapes and exponents. A model that starts another spelling is then forced
on to another value.

llguidance's lexer is greedy and never backtracks. So every terminal here is one whole JSON token (a string, a
number, a bracket or a separator), and no terminal runs on into the next.
"""
