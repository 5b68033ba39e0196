"""Runs vLLM inside the training process."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from glassloop.configs.schema import Config
from glassloop.dependencies import fix_for
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.engines import text_model, vllm_cpu
from glassloop.rollout.engines.base import Completion, Request
from glassloop.rollout.engines.stops import StopTexts, stop_finder
from glassloop.rollout.tokenizer import open_tokenizer

# Users may not set these, because the log-probs or the ranks' process group depend on them.
_FIXED_ARGS = {
    "model", "dtype", "logprobs_mode", "generation_config", "distributed_executor_backend",
    "pipeline_parallel_size", "data_parallel_size",
}  # fmt: skip


def _import_vllm() -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are copied within this process
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    try:
        import vllm.distributed.parallel_state
    except (ImportError, OSError) as error:  # such as a build for another torch or device
        raise UserError(f"vLLM cannot be imported: {error!s:.300}\n{fix_for('vllm')}") from None
    # With this private function, a closing engine would destroy the trainer's process group too.
    vllm.distributed.parallel_state.destroy_distributed_environment = lambda: None
    return vllm


def check_engine_args(args: dict[str, Any]) -> None:
    if "tensor_parallel_size" in args:
        raise UserError("Set rollout.tensor_parallel, not engine_args.tensor_parallel_size.")
    if fixed := sorted(_FIXED_ARGS & args.keys()):
        raise UserError(f"glassloop sets rollout.engine_args.{fixed[0]} itself. Remove it.")
    if "max_model_len" in args:  # a shorter one would cut responses without the trainer knowing
        raise UserError(
            "vLLM's max_model_len is the longest prompt plus max_new_tokens. Remove "
            "rollout.engine_args.max_model_len, and set data.max_prompt_tokens instead."
        )
    if args.get("speculative_config") and not torch.cuda.is_available():
        raise UserError(
            "On a CPU, vLLM gives drafted tokens a log-prob of NaN. "
            "Remove rollout.engine_args.speculative_config."
        )
    vllm = _import_vllm()
    known = {*vllm.EngineArgs.__dataclass_fields__, *vllm.LLM.__init__.__annotations__}
    for name in args.keys() - known:
        hint = did_you_mean(name, known) or " Remove it."
        raise UserError(f"vLLM has no argument for rollout.engine_args.{name}.{hint}")


class VllmEngine:
    """Initialise torch.distributed first, or vLLM gives each rank a process group of its own."""

    def __init__(self, config: Config, model_config: Any, dtype: torch.dtype, max_len: int) -> None:
        self._vllm = _import_vllm()
        from glassloop.rollout.engines import vllm_rounds

        args = {
            "model": config.model.name,
            "trust_remote_code": config.model.trust_remote_code,
            "dtype": str(dtype).removeprefix("torch."),
            "max_model_len": max_len,
            "seed": config.run.seed,
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": config.rollout.tensor_parallel,
            "logprobs_mode": "processed_logprobs",  # after temperature, as the trainer's are
            "generation_config": "vllm",  # no sampling defaults from the model's files
            "enable_prefix_caching": None,  # on wherever the architecture allows it
            "language_model_only": True,  # A multimodal model's towers are not loaded or synced.
            # Mistral's models also come in a format of their own, with other names for weights.
            "config_format": "hf",
            "load_format": "hf",
            "scheduler_cls": f"{vllm_rounds.__name__}.make_scheduler",
        }
        no_torchvision = text_model.lacks_torchvision(model_config)
        self._as_text_model = text_model.runs_as_text_model(model_config)
        if self._as_text_model:
            vllm_cpu.register_text_loader()
            args |= {"hf_overrides": text_model.text_config, "load_format": text_model.LOAD_FORMAT}
        groups = config.rollout.prompts_per_step + config.rollout.spare_groups
        engines = torch.distributed.get_world_size() // config.rollout.tensor_parallel
        samples = -(-groups // engines) * config.rollout.samples_per_prompt
        if torch.cuda.is_available():
            args["gpu_memory_utilization"] = config.rollout.gpu_memory_utilization
            # vLLM's float32 attention is in Triton, whose products otherwise keep only 10 bits.
            if dtype == torch.float32:
                os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
            args["enable_sleep_mode"] = config.rollout.sleep
            args |= batch_limits(samples, config.rollout.engine_args)
        else:
            args |= vllm_cpu.prepare_for_cpu(model_config, dtype, max_len, samples)
        try:
            with _keeping_variables("LD_PRELOAD", "LOCAL_WORLD_SIZE"):
                self.llm = self._vllm.LLM(**args | config.rollout.engine_args)
        except Exception as error:  # vLLM refuses models and settings with errors of any type
            traceback.print_exc()  # to the run's log
            needs = no_torchvision and not self._as_text_model
            raise UserError(
                f"vLLM cannot start with {config.model.name}: {error!s:.600}\nCheck the model, "
                "rollout.engine_args and rollout.gpu_memory_utilization, or set "
                "rollout.engine=transformers."
                + " vLLM's class for this model may need torchvision, which is missing."
                * needs
            ) from None
        self._asleep, self._max_len = False, max_len
        self._outputs = vllm_rounds.QuickOutputs(self.llm.llm_engine)
        model = config.model.name, config.model.trust_remote_code, "model.name"
        self._stop_texts = stop_finder(lambda: open_tokenizer(*model)[1])

    def submit(self, request: Request) -> None:
        if self._asleep:
            raise RuntimeError("The engine is asleep and holds no weights: sync it first.")
        sampling = request.sampling
        final_only = self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        params = self._vllm.SamplingParams(**request.vllm_settings(), output_kind=final_only)
        prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
        engine = self.llm.llm_engine
        own_id = engine.add_request(request.id, prompt, params)
        stops = self._stop_texts(sampling.stop) if sampling.stop else None
        room = min(sampling.max_new_tokens, self._max_len - len(request.prompt_ids))
        self._outputs.follow(own_id, room, _enders(sampling.stop_ids, stops))
        if stops:
            # To find stop texts itself, vLLM decodes every token twice, which doubles the host's
            # work. So we replace the private method that is given each request's new tokens.
            collector = engine.output_processor.request_states[own_id].detokenizer
            collector.update = partial(_extend_until_stop, collector.token_ids, stops)

    def poll(self) -> list[Completion]:
        return [_completion(result) for result in self.llm.llm_engine.step()]

    def abort(self, ids: list[str]) -> list[Completion]:
        """Read each request's tokens so far from vLLM's private state, and then abort it.

        vLLM's own abort drops the tokens, and streaming them would slow every decoding step.
        """
        from vllm.v1.engine import FinishReason

        engine, wanted = self.llm.llm_engine, set(ids)
        results = [
            state.make_request_output([], None, FinishReason.ABORT, None)
            for state in engine.output_processor.request_states.values()
            if state.external_req_id in wanted
        ]
        engine.abort_request(ids)
        return [_completion(result) for result in results]

    def sleep(self) -> None:
        if not self._asleep:
            self.llm.sleep(level=2)
        self._asleep = True

    def sync(self, model: Any, weights: Iterable[tuple[str, Any]]) -> None:
        # Keys and values cached under the old weights must go. vLLM only warns when they cannot.
        if self.llm.llm_engine.has_unfinished_requests() or not self.llm.reset_prefix_cache():
            raise RuntimeError("Requests are still running: abort them before a weight sync.")
        if self._asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        self.llm.apply_model(lambda target: _load(target, model, weights, self._as_text_model))
        if self._asleep:
            self.llm.wake_up(tags=["kv_cache"])
            self._asleep = False

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
        # vLLM stores the errors of its optional imports. Their tracebacks reach the frames of the
        # run that first imported it, and with them all of that run's models.
        for module in [m for name, m in sys.modules.copy().items() if name.startswith("vllm.")]:
            for value in getattr(module, "__dict__", {}).values():
                if issubclass(type(value), BaseException):
                    value.__traceback__ = value.__context__ = value.__cause__ = None


def batch_limits(samples: int, given: dict[str, Any]) -> dict[str, int]:
    """Raise vLLM's defaults, which may split a batch over 256 and give one over 512 no graph."""
    size = min(-(-samples // 16) * 16, 1024)  # large CUDA graphs come in multiples of 16
    limits = {"max_num_seqs": size} if size > 256 else {}
    if size > 512 and not {"cudagraph_capture_sizes", "compilation_config"} & given.keys():
        limits["max_cudagraph_capture_size"] = size
    return limits


@lru_cache(maxsize=8)
def _enders(stop_ids: tuple[int, ...], stops: StopTexts | None) -> frozenset[int]:
    return frozenset(stop_ids).union(stops.closers if stops else ())


def _extend_until_stop(ids: list[int], stops: StopTexts, new: list[int], _: bool) -> str | None:
    """Replaces the `update` of vLLM's detokenizer. Returning any text ends the request."""
    for token in new:
        ids.append(token)
        if token in stops.closers and stops.completed_by(ids):
            return "stop"
    return None


def _completion(result: Any) -> Completion:
    (output,) = result.outputs
    logprobs = [output.logprobs.logprobs[i] for i in output.logprobs.start_indices]
    return Completion(result.request_id, list(output.token_ids), logprobs, output.finish_reason)


def as_stored(model: Any, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """vLLM reads a checkpoint's layout, which transformers changes on loading: it fuses experts."""
    for name, tensor in weights:  # This is the undocumented inverse that `save_pretrained` uses.
        yield from revert_weight_conversion(model, {name: tensor}).items()


def _load(target: Any, model: Any, weights: Iterable[tuple[str, Any]], as_text: bool) -> None:
    vllm_cpu.unpack(target)
    pairs = as_stored(model, weights)
    loaded = target.load_weights(text_model.text_weights(target, pairs) if as_text else pairs)
    missed = {name for name, _ in target.named_parameters()} - loaded if loaded is not None else ()
    if missed:
        raise UserError(
            f"A weight sync would leave {len(missed)} of vLLM's tensors stale, such as "
            f"{min(missed)}. Set rollout.engine=transformers for this model."
        )


@contextmanager
def _keeping_variables(*names: str) -> Iterator[None]:
    """Restore variables that vLLM sets for its workers, so that our children do not get them."""
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
