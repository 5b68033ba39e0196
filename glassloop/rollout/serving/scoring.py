"""Scores given tokens, and answers with arrays. vLLM's own route turns each value into text."""

import asyncio
from typing import Any
from uuid import uuid4

import numpy as np
from fastapi import HTTPException, Request, Response
from pydantic import BaseModel, NonNegativeInt, PositiveInt, model_validator
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from glassloop.rollout.engines.scores import TopK, encode_scores


class ScoreRequest(BaseModel):
    model: str | None = None
    prompt: list[list[NonNegativeInt]] = []
    counts: list[PositiveInt] = []  # how many of each prompt's last tokens to score
    k: NonNegativeInt = 0

    @model_validator(mode="after")
    def _each_token_has_one_before_it(self) -> "ScoreRequest":
        if any(count >= len(ids) for ids, count in zip(self.prompt, self.counts, strict=True)):
            raise ValueError("a prompt's first token cannot be scored")
        return self


async def score_route(body: ScoreRequest, request: Request) -> Response:
    state = request.app.state
    if body.model and not state.openai_serving_models.is_base_model(body.model):
        raise HTTPException(404, "An adapter's scores come only from /v1/completions.")
    engine, samples = state.engine_client, zip(body.prompt, body.counts, strict=True)
    scores = await asyncio.gather(*(score(engine, ids, count, body.k) for ids, count in samples))
    return Response(encode_scores(scores), media_type="application/octet-stream")


async def score(engine: Any, ids: list[int], count: int, k: int) -> TopK:
    """The log-probs of the last `count` tokens, at temperature 1."""
    params = SamplingParams(
        max_tokens=1,
        prompt_logprobs=k,
        detokenize=False,
        flat_logprobs=True,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    prompt = {"type": "token", "prompt_token_ids": ids}
    *_, output = [output async for output in engine.generate(prompt, params, uuid4().hex)]
    # Each position has the prompt's own token first, and then the k likeliest in order.
    flat, last = output.prompt_logprobs, slice(-count * (k + 1), None)
    logprobs = np.array(flat.logprobs[last], np.float32).reshape(count, k + 1).clip(min=-9999)
    top_ids = np.array(flat.token_ids[last], np.int32).reshape(count, k + 1)
    return TopK(logprobs[:, 0], top_ids[:, 1:], logprobs[:, 1:])
