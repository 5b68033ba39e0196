"""Loads the model's tokenizer and config, encodes problems, and decodes sampled ids."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from os.path import isfile
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.models.auto import CONFIG_MAPPING, tokenization_auto

from glassloop.configs.schema import DataConfig, ModelConfig
from glassloop.errors import UserError
from glassloop.rollout.chat import ChatTemplate, TemplateFailure
from glassloop.trajectory import Opening, Problem


@dataclass(frozen=True)
class Prompt:
    problem: Problem
    ids: np.ndarray


def context_length(model_config: Any) -> int | None:
    return getattr(model_config.get_text_config(), "max_position_embeddings", None)


def needs_remote_code(name: str) -> bool:
    """Whether the model's files name their own code for a new architecture or for the tokenizer."""
    with suppress(OSError, ValueError):
        config, _ = PreTrainedConfig.get_config_dict(name)
        is_new = "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING
        return is_new or "auto_map" in tokenization_auto.get_tokenizer_config(name)
    return False


def open_tokenizer(name: str, trust: bool, key: str) -> tuple[Any, Any]:
    """A model's config and tokenizer. `key` is the setting that names the model, for messages."""
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise UserError(f"There is no folder {name}. Set {key} to a folder or a hub id.")
    if isfile(f"{name}/adapter_config.json") and not isfile(f"{name}/config.json"):
        raise UserError(
            f"{name} holds an adapter, not a model. Set {key} to its run's model/, or to the "
            "result of `glassloop export CHECKPOINT OUT_DIR`."
        )
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
        return config, AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    except (OSError, ValueError) as error:
        if isinstance(error, ValueError) and not trust and needs_remote_code(name):
            raise UserError(
                f"The model '{name}' needs Python code of its own. If you trust it to run on this "
                "machine, set model.trust_remote_code=true."
            ) from None
        raise UserError(
            f"Cannot open the model '{name}': {str(error).strip().splitlines()[0]}\n"
            f"Set {key} to a hub id that you can reach, or to a folder that holds "
            "config.json, the weights and the tokenizer."
        ) from None


class ChatTokenizer:
    def __init__(self, model: ModelConfig, data: DataConfig) -> None:
        self._data = data
        self._characters = cache(self._count_characters)
        name, trust = model.name, model.trust_remote_code
        self.model_config, self.tokenizer = open_tokenizer(name, trust, "model.name")
        self.context = context_length(self.model_config)
        try:
            generation = GenerationConfig.from_pretrained(name)
        except OSError:
            generation = GenerationConfig.from_model_config(self.model_config)
        # Chat models often end a turn on one id and a document on another.
        ends = [self.tokenizer.eos_token_id, *np.ravel([generation.eos_token_id]).tolist()]
        self.eos_ids = tuple(sorted({end for end in ends if end is not None}))
        self.now = datetime.now()  # Set it before the template is first used.

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._data.template_args, self.eos_ids, self.now)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The model's own end-of-sequence ids, and any others that end a turn in its template."""
        return self.template.stop_ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def response_text(self, ids: list[int]) -> str:
        """Decode without the final stop token. Other special tokens stay: some mark thinking."""
        return self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def text_offsets(self, ids: list[int]) -> np.ndarray:
        """Where each token starts in the decoded text. The bytes of one character share a start."""
        sizes = np.fromiter(map(self._characters, ids), np.int32, len(ids))
        if ids and sizes[0] > 0:
            sizes[0] = len(self.decode(ids[:1]))  # some tokenizers drop a text's first space
        pending: list[int] = []
        shown = np.flatnonzero(sizes)  # An unknown id adds nothing, even inside a character.
        partial = np.append(sizes[shown] < 0, False)
        for place in np.flatnonzero(partial).tolist():
            i = int(shown[place])
            text = self.decode([*pending, ids[i]])
            goes_on = text.endswith("\ufffd") and partial[place + 1]
            sizes[i], pending = (0, [*pending, ids[i]]) if goes_on else (len(text), [])
        return sizes.cumsum() - sizes

    def _count_characters(self, token: int) -> int:
        """How many characters the token adds to a text, or -1 if it holds only part of one."""
        twice = self.decode([token, token])
        return -1 if "\ufffd" in twice else len(twice) - len(self.decode([token]))

    def prompt_limit(self, max_new_tokens: int) -> int | None:
        context, limit = self.context, self._data.max_prompt_tokens
        if context and (limit or 1) + max_new_tokens > context:
            prompt = f"data.max_prompt_tokens ({limit})" if limit else "a prompt"
            raise UserError(
                f"The model's context of {context} tokens cannot hold {prompt} and "
                f"max_new_tokens ({max_new_tokens}). Lower rollout.max_new_tokens, "
                "eval.max_new_tokens or data.max_prompt_tokens."
            )
        return limit or (context - max_new_tokens if context else None)

    def opening(self, problem: Problem) -> Opening:
        plain = isinstance(problem.prompt, str) and not self._data.chat_template
        try:
            return self.template.opening(
                problem.messages, problem.tools, plain, problem.template_args, problem.prefill
            )
        except TemplateFailure as error:
            raise UserError(
                f"The model's chat template refuses row {problem.instance_id} of "
                f"{problem.source}: {error}. Change that row's messages or data.template_args."
            ) from None
