"""Keeps the problems whose prompts fit the limit, and tokenises as few as it can to find them."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cache
from hashlib import blake2b

import numpy as np

from glassloop.errors import UserError
from glassloop.rollout.data.survey import Problems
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
        lengths = self._lengths(limit)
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
        """A fingerprint of the texts and their order. It does not depend on the files' paths."""
        digest = blake2b(self._problems.hashes[self._rows].tobytes(), digest_size=6)
        return f"{len(self)} prompts with hash {digest.hexdigest()}"

    def _lengths(self, limit: float) -> np.ndarray:
        """Each prompt's length in tokens, or an upper bound where that shows that it fits."""
        problems = self._problems
        added = cache(self._added_by_template)
        framing = np.array([added(kind.roles, kind.is_text) for kind in problems.kinds], np.int64)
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

    def _added_by_template(self, roles: tuple[str, ...] | None, is_text: bool) -> int:
        """A bound on the tokens that the template adds. With -1, each row is tokenised itself."""
        if roles is None:
            return -1
        messages = [{"role": role, "content": "x"} for role in roles]
        system = "x" if is_text and len(roles) > 1 else None
        problem = Problem("", "", None, "x" if is_text else messages, None, {}, system)
        try:
            return len(self._chat.opening(problem).ids) + 2 * len(roles)  # merges may differ
        except UserError:  # tokenising the real row raises this again, with that row's id
            return -1
