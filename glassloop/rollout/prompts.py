"""Keeps the problems whose prompts fit the limit, and tokenises as few as it can to find them."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from hashlib import blake2b

import numpy as np

from glassloop.errors import UserError
from glassloop.rollout.data.survey import Frame, Problems
from glassloop.rollout.tokenizer import ChatTokenizer, Prompt
from glassloop.trajectory import Problem

log = logging.getLogger(__name__)

ALWAYS_COUNTED = 2000  # so many of the longest texts are tokenised: a small set's lengths are exact
BYTES_PER_TOKEN = 64  # no real text has more, so a huge one is dropped without minutes of counting


class Prompts:
    """A data set's prompts, each tokenised when it is read. `key` names the set in messages."""

    def __init__(
        self, chat: ChatTokenizer, problems: Problems, max_new_tokens: int, key: str
    ) -> None:
        self._chat, self._problems = chat, problems
        limit = (chat.prompt_limit(max_new_tokens) if len(problems) else None) or np.inf
        self._limit, lengths = limit, self._lengths(problems, limit)
        self._rows = np.flatnonzero(lengths <= limit)
        if len(problems) and not len(self._rows):
            raise UserError(
                f"Every prompt of {key} is over {limit} tokens; the shortest has {lengths.min()}. "
                "Raise data.max_prompt_tokens if it is set, or lower max_new_tokens."
            )
        if dropped := len(problems) - len(self._rows):
            log.warning(f"Dropped {dropped} of {len(problems)} rows of {key}: over {limit} tokens.")
        self.longest = int(lengths[self._rows].max(initial=0))  # for a large set, an upper bound

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        problem = self._problems[self._rows[index]]
        ids = self._chat.opening(problem).ids
        if len(ids) > self.longest:
            raise UserError(
                f"The chat template makes {len(ids)} tokens of row {problem.instance_id} of "
                f"{problem.source}, far more than its text would need. Change or remove that row."
            )
        return Prompt(problem, ids)

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def count(self, field: str) -> Counter:
        """The number of rows for each value of `field`, which is "source" or "category"."""
        found: Counter = Counter()
        for number, rows in enumerate(np.bincount(self._problems.kind[self._rows]).tolist()):
            found[getattr(self._problems.kinds[number], field)] += rows
        return +found

    def first_of_each_source(self) -> list[Problem]:
        return [self._problems[row] for row in self._problems.firsts(self._rows)]

    @property
    def identity(self) -> str:
        """A fingerprint of the prompt column's texts and their order, but not of the files' paths.

        Every checkpoint holds it, so it must never change. It ignores what other columns add.
        """
        if (bare := self._problems.bare()) is self._problems:
            return self.full_identity
        return _fingerprint(bare.hashes[self._lengths(bare, self._limit) <= self._limit])

    @property
    def full_identity(self) -> str:
        """A fingerprint of the whole prompts, with their options, tools, prefills and so on."""
        return _fingerprint(self._problems.hashes[self._rows])

    def _lengths(self, problems: Problems, limit: float) -> np.ndarray:
        """Each prompt's length in tokens, or an upper bound where that shows that it fits."""
        added = cache(self._added_by_template)
        framing = np.array([added(kind.frame) for kind in problems.kinds], np.int64)
        bounds = problems.sizes + framing[problems.kind]  # a token holds at least one byte
        lengths, pending = bounds.copy(), problems.sizes <= BYTES_PER_TOKEN * limit

        def count(rows: np.ndarray) -> None:
            lengths[rows] = [len(self._chat.opening(problems[row]).ids) for row in rows.tolist()]
            pending[rows] = False

        longest = np.flatnonzero(pending)[np.argsort(bounds[pending])[-ALWAYS_COUNTED:]]
        count(np.sort(longest))
        unbounded = (framing < 0)[problems.kind]
        misled = (lengths > bounds)[~unbounded].any()  # as when a template repeats the text
        count(np.flatnonzero(pending & (misled | unbounded | (bounds > limit))))
        return lengths

    def _added_by_template(self, frame: Frame) -> int:
        """A bound on the tokens that the template adds. With -1, each row is tokenised itself."""
        roles, is_text, has_prefill, arguments = frame
        if roles is None:
            return -1
        messages = [{"role": role, "content": "x"} for role in roles]
        system = "x" if is_text and len(roles) > 1 else None
        problem = Problem("", "", None, "x" if is_text else messages, None, {}, system)
        tools, args = json.loads(arguments) if arguments else ([], {})
        problem = replace(problem, tools=tools, template_args=args, prefill="x" * has_prefill)
        try:
            margin = 2 * (len(roles) + has_prefill)  # merges may differ at each text's ends
            return len(self._chat.opening(problem).ids) + margin
        except UserError:  # tokenising the real row raises this again, with that row's id
            return -1


def _fingerprint(hashes: np.ndarray) -> str:
    return f"{len(hashes)} prompts with hash {blake2b(hashes.tobytes(), digest_size=6).hexdigest()}"
