"""Whether a rollout server suits a run. The same checks apply to one that comes back."""

import asyncio
import logging
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.rollout.engines.vllm_client import KEY_VARIABLE
from glassloop.rollout.envs.loops import on_shared_loop
from glassloop.rollout.servers.connection import Server, ServerFault
from glassloop.rollout.servers.protocol import LEASE_S, Info, shape_of

log = logging.getLogger(__name__)

START_TIMEOUT_S = 20.0


def holder_name(folder: Path | str) -> str:
    """A run keeps this name when it resumes, and so takes its servers back at once."""
    return f"{socket.gethostname()}:{Path(folder).resolve()}"


@dataclass(frozen=True)
class Needs:
    model: str
    model_config: Any
    dtype: str
    device: str
    context: int

    @property
    def command(self) -> str:
        return f"`glassloop serve {self.model} --rollout --dtype {self.dtype}`"

    def unmet(self, info: Info, holder: str | None) -> str | None:
        """Why this server cannot sample for the run named `holder`, and what to do about it."""
        ours = shape_of(self.model_config)
        if name := next((name for name in ours if info.shape.get(name) != ours[name]), None):
            return self.another_model(
                info, f"Its {name} is {info.shape.get(name)}, and not {ours[name]}."
            )
        if holder and info.holder not in (None, holder):
            return (
                f"it serves another run, {info.holder}. Give each run servers of its own. A run "
                f"that was killed lets go after {LEASE_S:g} s."
            )
        if info.device != self.device:
            return (
                f"it runs on {info.device} and the trainer on {self.device}, so weights cannot "
                "pass between them. Check CUDA_VISIBLE_DEVICES on both sides."
            )
        if info.dtype != self.dtype:
            return f"it samples in {info.dtype}, unlike model.dtype. Start it with {self.command}."
        if info.context < self.context:
            return (
                f"its context of {info.context} tokens is too short. Start it with "
                f"--vllm='--max-model-len {self.context}', or lower rollout.max_new_tokens."
            )
        return None

    def another_model(self, info: Info, how: str) -> str:
        return (
            f"it holds another model, {info.model}. {how} Correct model.name, or start it with "
            f"{self.command}."
        )


def check_servers(config: Config, needs: Needs, resuming: bool, first_rank: bool) -> None:
    """A resumed run can go on without some of its servers. In a new run, one may be a typo."""
    settings, folder = config.rollout, config.run.dir
    holder = (holder_name(folder) if folder else "a new run") if first_rank else None

    async def silence(url: str) -> str | None:
        server = Server(url, "", min(settings.server_timeout_s, START_TIMEOUT_S))
        try:
            if problem := needs.unmet(await server.ask_info(), holder):
                raise UserError(f"The rollout server {url} is refused: {problem}")
            await server.call("/v1/models")
        except ServerFault as fault:
            if fault.status in (401, 403):
                raise UserError(f"{url} asks for a key. Put it in {KEY_VARIABLE}.") from None
            if fault.status == 404:
                raise UserError(
                    f"{url} is not a rollout server. Start one with {needs.command}."
                ) from None
            return f"The rollout server {url} does not answer ({fault})."
        finally:
            await server.close()
        return None

    async def ask_all() -> list[str]:
        return list(filter(None, await asyncio.gather(*map(silence, settings.servers))))

    silent = on_shared_loop(ask_all()).result()
    if len(silent) == len(settings.servers) or (silent and not resuming):
        raise UserError(
            f"{silent[0]}\nStart it with {needs.command} and wait for it, or correct "
            "rollout.servers."
        )
    for problem in silent:
        log.warning(f"{problem} It will sample once it is back.")
