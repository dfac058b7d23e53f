"""Connect's lists of regular expressions, as names and patterns with `*` where they are that simple."""

import re
from itertools import product

_TOKEN = re.compile(
    r"\.[*+]|\[\^\\?\.\][*+]|\\w[*+]|\((?:\?:|\?<\w+>)?([\w|-]+|\.[*+]|\[\^\\?\.\][*+]|\\w[*+])\)|\\(\W)|[\w.$-]"
)
_MOST = 1000


def as_globs(expression: str) -> list[str] | None:
    """A bare dot is taken for a dot, as those who write it mean it."""
    text, choices, at, count = expression.removeprefix("^").removesuffix("$"), [], 0, 1
    while at < len(text):
        if (found := _TOKEN.match(text, at)) is None:
            return None
        word = found[1] or found[2] or found[0]
        choices.append(["*"] if word[-1] in "*+" and not found[2] else word.split("|") if found[1] else [word])
        if (count := count * len(choices[-1])) > _MOST:
            return None
        at = found.end()
    return list(map("".join, product(*choices)))


def overlap(one: str, other: str) -> bool:
    """Whether a name may begin as both of these patterns do."""
    short, long = sorted((one.partition("*")[0], other.partition("*")[0]), key=len)
    return long.startswith(short) and (short == long or short not in (one, other))


def is_match(expression: str, name: str) -> bool:
    try:
        return bool(re.fullmatch(for_python(expression), name))
    except re.error:
        return False


def for_python(expression: str) -> str:
    return re.sub(r"\(\?<(?=\w)", "(?P<", expression)
