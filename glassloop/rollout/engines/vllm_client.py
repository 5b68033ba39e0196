"""An HTTP client for the vLLM server that runs a teacher."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.pool import ThreadPool
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import httpx
import numpy as np
import tenacity

from glassloop.configs.schema import TeacherConfig
from glassloop.errors import Halt, UserError
from glassloop.rollout.engines.base import Completion, Request

log = logging.getLogger(__name__)
T = TypeVar("T")

KEY_VARIABLE = "VLLM_API_KEY"  # the server reads its key from the same variable
LOCAL_URL = re.compile(r"https?://(localhost|127[.\d]+|\[::1]|0\.0\.0\.0)([:/]|$)")


class ServerError(Halt):
    """A request was refused or got no answer. All are made before a step's first update."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TopK(NamedTuple):
    """The teacher's log-probs at each token of a response."""

    logprobs: np.ndarray  # [tokens], for the response's own tokens
    top_ids: np.ndarray  # [tokens, k], likeliest first
    top_logprobs: np.ndarray


class VllmClient:
    def __init__(self, config: TeacherConfig) -> None:
        self.url = str(config.url).rstrip("/").removesuffix("/v1")
        self.model = config.model
        self.retry_for_s = 0.0  # start-up does not retry, since the URL may simply be wrong
        self._config, self._key = config, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(
                f"{KEY_VARIABLE} holds characters that a key cannot have. Set it again."
            )
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=config.timeout_s,
            limits=httpx.Limits(max_connections=None),
            # Bypass proxies for a local server: a proxy would see the key, and not reach it.
            trust_env=not LOCAL_URL.match(self.url),
        )
        self._pool = ThreadPool(config.concurrency)  # an executor's threads would delay Ctrl-C
        self._given_up = threading.Event()  # once one request gives up, all the others do too
        self._warned_at, self._problem = -np.inf, ""
        self._written: SimpleQueue[Completion | BaseException] = SimpleQueue()

    def ask(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        """Return `read(the answer's JSON)`. A refusal is final; other failures are retried."""
        # The clock starts at the first failure, so that a request that times out is retried too.
        deadline = cache(lambda: time.monotonic() + self.retry_for_s)
        backoff = tenacity.wait_exponential(multiplier=0.25, max=5)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=lambda _: self._given_up.is_set() or deadline() <= time.monotonic(),
            wait=lambda state: min(backoff(state), deadline() - time.monotonic()),
            sleep=self._given_up.wait,  # type: ignore[arg-type]
            before_sleep=self._warn,
        )
        try:
            return retrying(self._request, path, body, read)
        except tenacity.RetryError:
            self._given_up.set()
        raise ServerError(f"The teacher at {self.url} does not answer ({self._problem}).")

    def _request(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        """Make one attempt. Raise ConnectionError if another attempt might succeed."""
        if self._given_up.is_set():
            raise ConnectionError
        try:
            answer = self._client.request("POST" if body else "GET", self.url + path, json=body)
            if answer.is_success:
                return read(answer.json())
            problem = self._without_key(f"{answer.status_code} {answer.text}")[:300]
            if answer.status_code < 500 and answer.status_code not in (408, 429):
                raise ServerError(f"{self.url} refused {path}: {problem}", answer.status_code)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = self._without_key(f"{type(error).__name__}: {error}")
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "its answer is not a vLLM server's"
        self._problem = problem
        raise ConnectionError

    def _warn(self, _: tenacity.RetryCallState) -> None:
        """Warn once for each outage, however many requests it hits."""
        if time.monotonic() - self._warned_at > (wait := self.retry_for_s):
            self._warned_at = time.monotonic()
            log.warning(f"The teacher fails ({self._problem}). Trying again for {wait:.0f} s.")

    def score(self, samples: Sequence[tuple[list[int], int]], k: int) -> Callable[[], list[TopK]]:
        """Start scoring the last `count` tokens of each (ids, count). Call the result to wait."""
        size = self._config.batch_size
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        pending = self._pool.map_async(lambda batch: self._score(batch, k), batches, 1)
        return lambda: [top for tops in pending.get() for top in tops]

    def _score(self, samples: Sequence[tuple[list[int], int]], k: int) -> list[TopK]:
        def read(answer: Any) -> list[TopK]:
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            return [
                _top_k(choice["prompt_logprobs"], ids, count, k)
                for choice, (ids, count) in zip(choices, samples, strict=True)
            ]

        prompts = [ids for ids, _ in samples]
        body = {"model": self.model, "prompt": prompts, "max_tokens": 1, "prompt_logprobs": k}
        return self.ask("/v1/completions", body, read)

    def submit(self, request: Request) -> None:
        """Ask the teacher to write a completion. With `poll`, this is an engine's interface."""
        sampling = request.sampling
        body = {
            "model": self.model,
            "prompt": request.prompt_ids,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0.0,  # unset, this and the penalty would come from the generation config
            "repetition_penalty": 1.0,
            "seed": request.seed,
            "stop": sampling.stop,
            "stop_token_ids": sampling.stop_ids,
            "return_token_ids": True,
        }

        def read(answer: Any) -> Completion:
            (choice,) = answer["choices"]
            ids = list(choice["token_ids"])
            return Completion(request.id, ids, [0.0] * len(ids), choice["finish_reason"])

        deliver = self._written.put
        self._pool.apply_async(self.ask, ("/v1/completions", body, read), {}, deliver, deliver)

    def poll(self) -> list[Completion]:
        try:
            result = self._written.get(timeout=0.1)
        except Empty:
            return []
        if isinstance(result, BaseException):
            raise result
        return [result]

    def close(self) -> None:
        self._given_up.set()
        self._pool.terminate()
        self._client.close()

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _top_k(entries: list[Any], ids: list[int], count: int, k: int) -> TopK:
    """Each entry holds the top k tokens and the response's own token, in no fixed order."""
    own, top_ids, top_logprobs = [], [], []
    for entry, token in zip(entries[len(ids) - count :], ids[len(ids) - count :], strict=True):
        own.append(entry[str(token)]["logprob"])
        ranked = sorted(entry, key=lambda key: entry[key]["rank"])[:k]
        top_ids.append([int(key) for key in ranked])
        top_logprobs.append([entry[key]["logprob"] for key in ranked])
    return TopK(
        np.array(own, np.float32),
        np.array(top_ids, np.int32).reshape(count, k),
        np.array(top_logprobs, np.float32).reshape(count, k),
    )
