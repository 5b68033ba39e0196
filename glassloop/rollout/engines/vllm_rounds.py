"""Cuts the host's work in a round of decoding, which is what a GPU waits for with a small model.

For most requests, a round only adds a token. vLLM still takes each through its block allocator and
its output processor. The two shortcuts here use its private state, and leave every other case to
vLLM. tests/rollout/engines/test_rounds.py compares them with its own way.
"""

from collections.abc import Container
from copy import copy
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec
from vllm.v1.request import RequestStatus

RUNNING = RequestStatus.RUNNING


def make_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """This is vLLM's `scheduler_cls`. A request asks for a block only when its last one is full."""
    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    scheduler = kind(vllm_config=vllm_config, **arguments)
    if not _is_plain(scheduler):
        return scheduler
    manager, block = scheduler.kv_cache_manager, min(s.block_size for s in _caches(scheduler))
    allocate, none_needed = manager.allocate_slots, manager.empty_kv_cache_blocks

    def allocate_slots(request: Any, tokens: int, **more: Any) -> Any:
        if tokens == 1 and request.num_computed_tokens % block and request.status is RUNNING:
            return none_needed
        return allocate(request, tokens, **more)

    manager.allocate_slots = allocate_slots
    return scheduler


class QuickOutputs:
    """Records a token that cannot end its request straight where vLLM would collect it."""

    def __init__(self, engine: Any) -> None:
        self._states = engine.output_processor.request_states
        self._scheduler = scheduler = engine.engine_core.engine_core.scheduler
        self._update = scheduler.update_from_output
        if _is_plain(scheduler):
            scheduler.update_from_output = self._update_from_output

    def follow(self, request_id: str, room: int, enders: Container[int]) -> None:
        """The request has room for so many tokens, and only one of `enders` can end it sooner."""
        state = self._states[request_id]
        flat = state.logprobs_processor.logprobs  # Only these two of its lists are ever read.
        state.quick = state.detokenizer.token_ids, flat.start_indices, flat.logprobs, room, enders

    def _update_from_output(self, scheduled: Any, output: Any) -> Any:
        if output.logprobs is None or output.logprobs.cu_num_generated_tokens is not None:
            return self._update(scheduled, output)
        sampled, places = output.sampled_token_ids, output.req_id_to_index
        values, others = output.logprobs.logprobs[:, 0].tolist(), {}
        requests, states = self._scheduler.requests, self._states
        ahead = isinstance(self._scheduler, AsyncScheduler)  # It holds a place for each token.
        for key, count in scheduled.num_scheduled_tokens.items():
            request, state = requests.get(key), states.get(key)
            if state and request and request.status is RUNNING and count == 1:
                ids, starts, logprobs, room, enders = state.quick
                new = sampled[place := places[key]]
                # vLLM takes a request's first and last tokens, and those of a pre-empted one.
                in_the_middle = 0 < len(ids) < room - 1 and not request.num_stale_output_tokens
                if in_the_middle and new and new[0] not in enders:
                    request.num_in_flight_tokens -= 1
                    request.num_output_placeholders -= ahead
                    request.append_output_token_ids(new[0])
                    ids.append(new[0])
                    starts.append(len(logprobs))
                    logprobs.append(values[place])
                    continue
            others[key] = count
        rest = copy(scheduled)
        rest.num_scheduled_tokens = others
        return self._update(rest, output)


def _caches(scheduler: Any) -> list[Any]:
    return [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]


def _is_plain(scheduler: Any) -> bool:
    """Recurrent state, drafted tokens and an outside cache all need vLLM's own bookkeeping."""
    kinds = {type(cache) for cache in _caches(scheduler)}
    extras = scheduler.vllm_config.speculative_config or scheduler.connector
    return bool(kinds) and kinds <= {FullAttentionSpec, SlidingWindowSpec} and not extras
