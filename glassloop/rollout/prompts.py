"""The problems whose prompts fit. A large set is tokenised only as far as that takes."""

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

ALWAYS_COUNTED = 2000  # of the longest texts, which makes `longest` exact for a small set
BYTES_PER_TOKEN = 64  # no real text has more, and a huge one would take minutes to count
BATCH = 1024


class Prompts:
    """`key` names the data set in messages."""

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
        self.longest = int(lengths[self._rows].max(initial=0))  # or more than any has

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
        """The rows of each `source` or `category`."""
        found: Counter = Counter()
        for number, rows in enumerate(np.bincount(self._problems.kind[self._rows]).tolist()):
            found[getattr(self._problems.kinds[number], field)] += rows
        return +found

    def first_of_each_source(self) -> list[Problem]:
        return [self._problems[row] for row in self._problems.firsts(self._rows)]

    @property
    def identity(self) -> str:
        """The same for the same texts in the same order, wherever they are kept."""
        digest = blake2b(self._problems.hashes[self._rows].tobytes(), digest_size=6)
        return f"{len(self)} prompts with hash {digest.hexdigest()}"

    def _lengths(self, limit: float) -> np.ndarray:
        """Exact wherever it decides whether a prompt fits; else an upper bound."""
        problems = self._problems
        # A token holds at least one byte.
        added = cache(self._added_by_template)
        framing = np.array([added(kind.roles, kind.is_text) for kind in problems.kinds], np.int64)
        bounds = problems.sizes + framing[problems.kind]
        lengths, pending = bounds.copy(), problems.sizes <= BYTES_PER_TOKEN * limit

        def count(rows: np.ndarray) -> None:
            for start in range(0, len(rows), BATCH):
                part = rows[start : start + BATCH]
                lengths[part] = self._chat.lengths([problems[row] for row in part.tolist()])
            pending[rows] = False

        longest = np.flatnonzero(pending)[np.argsort(bounds[pending])[-ALWAYS_COUNTED:]]
        count(np.sort(longest))
        unbounded = (framing < 0)[problems.kind]
        misled = (lengths > bounds)[~unbounded].any()  # such as by a template that repeats a text
        count(np.flatnonzero(pending & (misled | unbounded | (bounds > limit))))
        return lengths

    def _added_by_template(self, roles: tuple[str, ...] | None, is_text: bool) -> int:
        """At most so many tokens; -1 if each row must be counted, or its failure be named."""
        if roles is None:
            return -1
        messages = [{"role": role, "content": "x"} for role in roles]
        system = "x" if is_text and len(roles) > 1 else None
        problem = Problem("", "", None, "x" if is_text else messages, None, {}, system)
        try:
            return len(self._chat.opening(problem).ids) + 2 * len(roles)  # tokens merge at seams
        except UserError:
            return -1
