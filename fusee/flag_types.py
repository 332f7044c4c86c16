"""Readers for the values of command-line flags."""

import argparse
import json
import re
from decimal import Decimal
from typing import Any


def count(text: str) -> int:
    """As in vLLM, k, m and g stand for powers of 1,000, and K, M and G for powers of 1,024."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text.strip()):
        digits, suffix = match.groups()
        value = Decimal(digits) * (1024 if suffix.isupper() else 1000) ** ("", "k", "m", "g").index(suffix.lower())
        if value >= 1 and value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")


def length(text: str) -> int | None:
    return None if text in ("-1", "auto") else count(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid JSON: {error}") from error
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def limits(text: str) -> dict[str, Any]:
    """JSON, or vLLM's earlier spelling: image=4,audio=1."""
    if not re.fullmatch(r"\w+=\d+(, *\w+=\d+)*", text):
        return json_object(text)
    return {name: int(most) for name, most in re.findall(r"(\w+)=(\d+)", text)}


def name_or_none(text: str) -> str | None:
    return None if text == "None" else text


def numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]
