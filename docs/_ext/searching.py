"""Lets a search find the other spellings of a word. search_scorer.js orders the results."""

import re

from sphinx.search.en import SearchEnglish

_COLLECTIVE = re.compile(r"\b(all|reduce)[-_](gather|reduce|scatter|to[-_]all)", re.IGNORECASE)
_WITH_VERSION = re.compile(r"\b([A-Z]{3,})\d\b")


class WithOtherSpellings(SearchEnglish):
    def split(self, input):
        """Index all-gather also as allgather and all_gather, and FSDP2 also as FSDP."""
        parts = [re.split("[-_]", match[0]) for match in _COLLECTIVE.finditer(input)]
        joined = [joint.join(each) for each in parts for joint in ("", "_")]
        return [*super().split(input), *joined, *_WITH_VERSION.findall(input)]


def setup(app):
    app.add_search_language(WithOtherSpellings)
    return {"parallel_read_safe": True}
