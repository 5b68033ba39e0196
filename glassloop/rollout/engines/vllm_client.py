"""An HTTP client for the vLLM server that runs a teacher."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from queue import Empty, Queue
from typing import Any, TypeVar

import httpx
import numpy as np
import tenacity

from glassloop import signals
from glassloop.configs.schema import TeacherConfig
from glassloop.errors import Halt, UserError
from glassloop.rollout.engines.base import Completion, Request
from glassloop.rollout.engines.scores import SCORES_PATH, TopK, decode_scores, read_prompt_logprobs

log = logging.getLogger(__name__)
T = TypeVar("T")

KEY_VARIABLE = "VLLM_API_KEY"  # the server reads its key from the same variable
LOCAL_URL = re.compile(r"https?://(localhost|127[.\d]+|\[::1]|0\.0\.0\.0)([:/]|$)")


class ServerError(Halt):
    """A request was refused or got no answer. All are made before a step's first update."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that a key cannot have. Set it again.")
    return key


class VllmClient:
    def __init__(self, config: TeacherConfig) -> None:
        self.url = str(config.url).rstrip("/").removesuffix("/v1")
        self.model = config.model
        self.retry_for_s = 0.0  # start-up does not retry, since the URL may simply be wrong
        self._config, self._key = config, api_key()
        self.sends_arrays = False  # whether the server has the route that `glassloop serve` adds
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
        self._written: Queue[Completion | BaseException] = Queue()

    def ask(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        """Return `read(the answer's JSON)`."""
        return self._ask_bytes(path, body, lambda content: read(json.loads(content)))

    def _ask_bytes(self, path: str, body: dict[str, Any] | None, read: Callable[[bytes], T]) -> T:
        """A refusal is final; other failures are retried."""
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
                return read(answer.content)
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

    def look_for_arrays(self) -> None:
        """Arrays cost both sides far less than JSON, but only `glassloop serve` sends them."""
        try:
            self._ask_bytes(SCORES_PATH, {"model": self.model}, decode_scores)
            self.sends_arrays = True
        except ServerError as error:
            if error.status is None:
                raise

    def score(self, samples: Sequence[tuple[list[int], int]], k: int) -> Callable[[], list[TopK]]:
        """Start scoring the last `count` tokens of each (ids, count). Call the result to wait."""
        size = self._config.batch_size
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        pending = self._pool.map_async(lambda batch: self._score(batch, k), batches, 1)

        def scores() -> list[TopK]:
            while not pending.ready():
                signals.check()
                pending.wait(signals.CHECK_S)
            return [top for tops in pending.get() for top in tops]

        return scores

    def _score(self, samples: Sequence[tuple[list[int], int]], k: int) -> list[TopK]:
        prompts = [ids for ids, _ in samples]
        if self.sends_arrays:
            counts = [count for _, count in samples]
            body = {"model": self.model, "prompt": prompts, "counts": counts, "k": k}
            return self._ask_bytes(SCORES_PATH, body, decode_scores)
        body = {"model": self.model, "prompt": prompts, "max_tokens": 1, "prompt_logprobs": k}
        read = partial(read_prompt_logprobs, samples=samples, k=k)
        return self._ask_bytes("/v1/completions", body, read)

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
