"""Turns data rows into Problems. It knows the layouts of verl, TRL, ms-swift and slime."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import count
from typing import Any

from glassloop.configs.schema import DataConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data import columns, messages
from glassloop.rollout.data.columns import Column, DataRow, find_field, in_metadata, is_blank
from glassloop.rollout.data.disk.sharing import once_per_node
from glassloop.rollout.data.disk.stored_problem import LARGE, stored
from glassloop.rollout.data.left_out import MEDIA, left_out, words_of
from glassloop.rollout.data.packed import TOO_DEEP, PackedRows, pack
from glassloop.rollout.data.prompt_format import PromptFormat
from glassloop.rollout.data.question import QuestionParts, is_preamble
from glassloop.rollout.data.sources import Source, load_sources
from glassloop.rollout.data.survey import Problems
from glassloop.rollout.data.tasks import TASKS
from glassloop.trajectory import Message, Problem

log = logging.getLogger(__name__)

SURROGATE = re.compile(r"[\ud800-\udfff]")
PLACEHOLDER = re.compile(r"(?i)<\|?(?:image|img|audio|video)[^<>]{0,12}>")
INSPECTED_ROWS = 100  # so many rows of each file are searched for columns that the prompt lacks


def load_problems(
    names: list[str], config: DataConfig, held_out: bool, need_prompt: bool = True
) -> Problems:
    """The problems of every named source, in order. `held_out` picks a task's or hub's split."""
    named = [(name, load_sources(name, held_out)) for name in names]
    packed = _packed([source for _, sources in named for source in sources], held_out)
    files = []
    for name, sources in named:
        own = DataConfig(system=config.system) if name in TASKS else config  # tasks ignore *_key
        earlier: Counter[str] = Counter()  # the rows of a pattern's shards are numbered throughout
        said: set[str] = set()
        for source in sources:
            files.append(_File(source, next(packed), earlier[source.stem], own, need_prompt, said))
            earlier[source.stem] += len(files[-1])
    # Only one source needs the category column. The others use their own names as the category.
    key = config.category_key
    if key and not set(names) <= set(TASKS) and not any(f.category_of.names for f in files):
        headers = {column: None for file in files for column in file.rows.columns}
        raise _no_column("category_key", in_metadata([key]), ", ".join(names), headers)
    several = len(names) > 1 or len({file.stem for file in files}) > 1
    for file in files:
        if several and not file.category_of.names:
            file.category = file.stem
    problems = Problems(*files, bare=[file.bare() for file in files])
    for file in files:
        file.warn_of_left_out_columns()
    return problems


def _packed(sources: list[Source], held_out: bool) -> Iterator[PackedRows]:
    """Each source's rows. One scratch file holds them all, since there may be many shards."""
    versions = [(source.name, source.version) for source in sources]
    scratch, indexes = once_per_node(
        (versions, held_out) if all(source.version for source in sources) else None,
        lambda scratch: [pack(source.name, source.rows, scratch) for source in sources],
    )
    return (PackedRows(scratch, index) for index in indexes)


class _File(Sequence[Problem]):
    """The problems of one file or data set. Each is made from its row on demand, to save memory."""

    def __init__(
        self,
        source: Source,
        rows: PackedRows,
        first_id: int,
        config: DataConfig,
        need_prompt: bool,
        said: set[str],
    ) -> None:
        """`said` collects the lines that were logged, since one is enough for all like rows."""
        name = source.name
        self._name, self.stem, self.rows = name, _encodable(source.stem), rows
        self._first_id, self._config, self._said = first_id, config, said
        self._env_may_ask = not need_prompt
        self._is_bare = False
        self.category: str | None = None  # the category of the rows that name none

        def column(setting: str, usual: Sequence[str], needed: bool = False) -> Column:
            key = getattr(config, setting)
            found = Column([key] if key else usual, rows, rows.columns)
            if (key or needed) and not found.names:
                raise _no_column(setting, [key] if key else usual, name, rows.columns)
            return found

        text = config.prompt_format
        self._format = PromptFormat(text, name, rows) if text else None
        is_mbpp = need_prompt and "test_list" in rows.columns  # elsewhere `text` may be anything
        prompts = [*columns.PROMPT, "text"] if is_mbpp else columns.PROMPT
        self._prompt_of = Column([], rows) if text else column("prompt_key", prompts, need_prompt)
        if self._prompt_of.names[:2] == ["instruction", "input"]:
            raise UserError(
                f"{name} has both instruction and input. Join them with "
                """data.prompt_format='"{instruction}\\n\\n{input}"', """
                "or choose one with data.prompt_key."
            )
        self._answer_of = column("answer_key", columns.ANSWER)
        categories = in_metadata([config.category_key] if config.category_key else columns.CATEGORY)
        completions = [config.completion_key] if config.completion_key else columns.COMPLETION
        usual = columns.ID, columns.SOURCE, columns.SYSTEM, columns.TOOLS, columns.TEMPLATE_ARGS
        others = [Column(names, rows, rows.columns) for names in (categories, completions, *usual)]
        self.category_of, self._completion_of, self._id_of, self._source_of = others[:4]
        self._system_of, self._tools_of, self._args_of = others[4:]
        self._used = [name for found in (self._answer_of, *others) for name in found.names]
        self._media = [column for column in rows.columns if words_of(column) & MEDIA]
        self._parts = QuestionParts(rows, self._used, self._note_addition)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Problem]:
        return map(self._kept, count(), self.rows)

    def __getitem__(self, index: int) -> Problem:  # type: ignore[override]
        return self._kept(index, self.rows[index])

    def _kept(self, index: int, row: DataRow) -> Problem:
        """The row's problem, in a form that takes little memory however large the row is."""
        try:
            problem = self._problem(index, row)
        except RecursionError:  # the readers do not check the depth of JSON inside a cell
            raise UserError(f"{self._name}, row {index + 1}: JSON {TOO_DEEP}") from None
        if self.rows.size(index) <= LARGE:
            return problem
        return stored(problem, partial(self.rows.__getitem__, index), partial(self._problem, index))

    def bare(self) -> "_File":
        """The same problems with only the first prompt column's text, and nothing added to it."""
        has_more = self._prompt_of.names[1:] or self._tools_of.names or self._args_of.names
        if not (has_more or self._parts or self._config.prefill):
            return self
        bare = copy(self)
        bare._is_bare = True
        return bare

    def warn_of_left_out_columns(self) -> None:
        spread = range(0, len(self), -(-len(self) // INSPECTED_ROWS))
        found: dict[str, None] = {}
        for index in sorted({*spread, *self.rows.first_filled.values()}):
            problem = self._problem(index, self.rows[index])
            asked = self._format.fields if self._format else self._prompt_of.names[:1]
            used = [*self._used, *(name.partition(".")[0] for name in asked)]
            found |= dict.fromkeys(left_out(problem, used) if problem.prompt else [])
        if found:
            self._say(
                log.warning,
                f"these columns may be part of the question, but the model does not see them: "
                f"{', '.join(found)}. If it needs one that holds text, name it in "
                "data.prompt_format.",
            )

    def _problem(self, index: int, row: DataRow) -> Problem:
        config = self._config
        try:
            prompt, reply = self._prompt(row)
        except UserError as error:
            origin = "data.prompt_format" if self._format else self._prompt_of.names[0]
            raise UserError(
                f"{self._name}, row {index + 1}: the prompt ({origin}) {error}. "
                "Correct the row, remove it, or choose another column with data.prompt_key."
            ) from None
        has_system = isinstance(prompt, list) and any(m["role"] == "system" for m in prompt)
        completion = self._completion_of(row)
        if completion is not None:
            completion = messages.final_reply(completion) or completion
        elif not (config.completion_key or config.prefill):
            completion = reply or None
        return Problem(
            instance_id=_text(self._id_of(row)) or str(self._first_id + index),
            source=_text(self._source_of(row)) or self.stem,
            category=_text(self.category_of(row)) or self.category,
            prompt=_encodable(prompt),
            answer=_encodable(self._answer_of(row)),
            row=row,
            system=None if has_system else _text(self._system_of(row)) or _text(config.system),
            completion=_text(completion),
            tools=self._for_template(self._tools_of, row, messages.read_tools) or [],
            template_args=self._for_template(self._args_of, row, messages.read_template_args) or {},
            prefill=_encodable(reply) if config.prefill and not self._is_bare else "",
        )

    def _prompt(self, row: DataRow) -> tuple[str | list[Message], str]:
        """The prompt, and the text of the assistant message that followed it, if any."""
        if not (self._format or self._prompt_of.names):
            return "", ""
        prompt, reply = messages.read_prompt((self._format or self._asked)(row)), ""
        if isinstance(given := prompt, list):
            prompt, reply = messages.split_reply(given, self._config.prefill)
            if len(prompt) < len(given) and not self._config.prefill:
                self._say(
                    log.info,
                    "a final assistant message is not part of the prompt. To have the model "
                    "continue it, set data.prefill=true.",
                )
        if self._parts and not (self._format or self._is_bare):
            # Whoever wrote messages or an environment has chosen what the model may read.
            prompt = self._parts.added_to(
                prompt, row, isinstance(prompt, list) or self._env_may_ask
            )
        for name in self._media:
            if row.get(name) and (mark := PLACEHOLDER.search(messages.text_of(prompt))):
                raise UserError(f"has {mark[0]} for the column {name}, and {messages.TEXT_ONLY}")
        return prompt, reply

    def _asked(self, row: DataRow) -> Any:
        """The prompt's cell. In some code sets the first choice holds only the tests' imports."""
        given, (first, *others) = self._prompt_of(row), self._prompt_of.names
        if others and not self._is_bare and isinstance(given, str) and is_preamble(given):
            for name in others:
                if not is_blank(cell := find_field(row, name)) and cell is not given:
                    self._say(log.info, f"the prompt is {name}, as {first} holds only helper code.")
                    return cell
        return given

    def _for_template(self, column: Column, row: DataRow, read: Callable[[Any], Any]) -> Any:
        if self._is_bare or not (cell := column(row)):
            return None
        if (value := read(cell)) is None:
            self._say(
                log.warning,
                f"the chat template does not get {column.names[0]} where it is malformed. Tools "
                "are a list of JSON schemas with names, and template arguments a JSON object.",
            )
        return _encodable(value)

    def _note_addition(self, what: str) -> None:
        self._say(log.info, f"the prompt also gets {what}. data.prompt_format can change that.")

    def _say(self, write: Callable[[str], None], line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            write(f"{self._name}: {line}")


def _no_column(setting: str, names: Sequence[str], source: str, has: Iterable[str]) -> UserError:
    near = did_you_mean(names[0], [header for header in has if header != names[0]])
    return UserError(
        f"{source}: no row has a value for {' or '.join(names)}.{near} Set data.{setting} "
        f"to one of the columns (column.field for a nested one): {', '.join(has)}."
        + (" Or join several with data.prompt_format." if setting == "prompt_key" else "")
    )


def _text(value: Any) -> str | None:
    return None if value is None else _encodable(str(value))


def _encodable(value: Any) -> Any:
    """Replace each lone surrogate with U+FFFD, because tokenizers and Parquet refuse them."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return value
