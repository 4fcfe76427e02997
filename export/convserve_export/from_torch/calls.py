"""A network's name with its constructor's arguments, as in `Net(width=2)`. Only plain values are read."""

import ast
from typing import Any

from convserve.errors import ModelError


def parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """The name is all that stands before the bracket, so it may hold dots and slashes."""
    name, bracket, rest = text.partition("(")
    try:
        call = ast.parse(f"call({rest if bracket else ')'}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
            return name.strip(), list(map(ast.literal_eval, call.args)), options
    except (SyntaxError, ValueError):
        pass
    raise ModelError(f"{text!r} is not a name, or a call with plain values such as Net(num_classes=5)")
