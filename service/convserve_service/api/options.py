"""What a request asks for beside its images, and the names that are slips for those options."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from fastapi.dependencies.utils import get_flat_params

from convserve_service.errors import RequestError

DEFAULT_TOP_K = 5

# What other servers and libraries call our options, without case or punctuation. All of these take numbers, so that
# `k=Zm9v` is left to whichever gateway added it.
_SYNONYMS = {
    "top_k": "k top topn limit maxresults maxlabels maxpredictions numresults numclasses classification",
    "min_confidence": "conf minconf score minscore minprob minprobability probability cut cutoff precision accept",
    "version": "modelversion",
    "index": "class classid classindex classidx label target",
}
_MEANT = {word: name for name, words in _SYNONYMS.items() for word in words.split()}
_ABOUT_A_CUT = re.compile("thres|tresh|confidence")
_NUMBER = re.compile(r"[-+]?[\d.,]{1,24}(e[-+]?\d+)?%?")


class Options(NamedTuple):
    top_k: int = DEFAULT_TOP_K
    version: str | None = None
    min_confidence: float | None = None  # in place of the model's own cut between `accept` and `review`
    model_name: str | None = None


@functools.lru_cache(maxsize=64)
def parse_query(query: bytes, known: tuple[str, ...]) -> Options:
    """`known` names the options that the route takes."""
    given = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
    refuse_slips(given, known)
    top_k, version, cut, model_name = (given.get(name) if name in known else None for name in Options._fields)
    if top_k is not None and not re.fullmatch(r"0*[1-9][0-9]{0,99}", top_k[:200]):
        raise RequestError("bad_request", f"top_k is {top_k[:20]!r}; it must be a whole number, 1 or more")
    return Options(int((top_k or "")[:200] or DEFAULT_TOP_K), version, parse_min_confidence(cut), model_name or None)


def parse_min_confidence(value: object) -> float | None:
    if value is None:
        return None
    try:
        if 0 <= (cut := float(str(value))) <= 1:
            return cut
    except ValueError:
        pass
    raise RequestError("bad_request", f"min_confidence is {value!r:.20}; it must be a number from 0 to 1, such as 0.9")


def checking_query(route_options: dict[str, Any]) -> dict[str, Any]:
    """Arguments for a FastAPI route, which would otherwise ignore a slip."""

    async def check_query(request: Request) -> None:
        known = [field.alias for field in get_flat_params(request.scope["route"].dependant)]
        refuse_slips(request.query_params, [name for name in known if name not in request.path_params])

    return route_options | {"dependencies": [*route_options.get("dependencies", ()), Depends(check_query)]}


def refuse_slips(given: Mapping[str, object], known: Collection[str], among: Collection[str] | None = None) -> None:
    """Refuses a name that was plainly meant for us. Others pass, as cache-busters and gateways add their own.

    With `among`, only slips for those options count.
    """
    for name, value in given.items():
        if name not in known and (meant := _meant(name[:40], str(value)[:40], known)) and meant in (among or [meant]):
            advice = f"did you mean {meant}?" if meant in known else f"it takes {', '.join(known) or 'none'}"
            if meant == "model_name" and meant not in known:
                advice = "a model is chosen by the path, as in /models/NAME/predict"
            raise RequestError("bad_request", f"this route has no parameter {name[:40]!r}; {advice}")


def _meant(name: str, value: str, known: Collection[str]) -> str | None:
    word = _plain(name)
    if word in ("model", "modelname"):
        return "model_name"
    for option in ("top_k", "min_confidence", "version", *known):
        if word == _plain(option) or (len(word) > 3 and _shortenings(word) & _shortenings(_plain(option))):
            return option
    if _NUMBER.fullmatch(value):
        return "min_confidence" if _ABOUT_A_CUT.search(word) else _MEANT.get(word)
    return "min_confidence" if word in ("threshold", "confidence") else None


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _shortenings(word: str) -> set[str]:
    """Two words have one in common if a letter was added, left out, changed, or swapped with its neighbour."""
    return {word[:place] + word[place + 1 :] for place in range(len(word) + 1)}
