"""Prints what launch/servers.sh needs to know, a line each. It takes the arguments of `train`."""

import os
import sys
from argparse import ArgumentParser

from glassloop.credentials import redact
from glassloop.errors import UserError
from glassloop.scripts import train
from glassloop.scripts._config import dashed_to_overrides, read_config


def visible_gpus() -> list[str]:
    import torch

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


def main(arguments: list[str]) -> int:
    parser = ArgumentParser("glassloop train")
    train.add_arguments(parser)
    args = parser.parse_intermixed_args(dashed_to_overrides(arguments, parser))
    try:  # Any URL shows the settings that conflict with servers, before these take time to start.
        args.settings.append("rollout.servers=http://127.0.0.1")
        model = read_config(args).model
    except UserError as error:
        print(f"glassloop: error: {redact(str(error))}", file=sys.stderr)
        return 2
    trust = "--trust-remote-code" if model.trust_remote_code else "--no-trust-remote-code"
    print(model.name, model.dtype, trust, " ".join(visible_gpus()), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
