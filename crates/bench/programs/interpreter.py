"""Keeps many parts of CPython busy for a number of seconds."""

import ast
import collections
import decimal
import json
import pathlib
import re
import sys
import time


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def work(source: str) -> None:
    tree = ast.parse(source)
    compile(tree, "source", "exec")
    words = collections.Counter(re.findall(r"\w+", source))
    json.loads(json.dumps([sorted(words.items()) for _ in range(5)]))
    sum(decimal.Decimal(n).sqrt() for n in range(500))
    fibonacci(21)


def main() -> None:
    source = pathlib.Path(collections.__file__).read_text(encoding="utf-8")
    end = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end:
        work(source)


main()
