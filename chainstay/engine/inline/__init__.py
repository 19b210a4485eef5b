"""Inline jobs: a row's sub-flow or agent runs inside its table's activity, at the cost of its calls alone.

A job keeps no state but the entries of its calls. When it must wait it gives up its lane, and is later walked again
from the top, which makes no call twice.
"""
