"""A real sandbox, or a skipped test on a machine that cannot make one."""

import pytest

from glassloop.configs.schema import SandboxConfig
from glassloop.errors import UserError
from glassloop.rollout.sandbox import Sandbox


def isolated(**settings):
    try:
        return Sandbox(SandboxConfig(**{"timeout_s": 60, **settings}))
    except UserError as error:
        pytest.skip(str(error))
