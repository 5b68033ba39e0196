"""Turn a checkpoint, from any ZeRO stage and number of ranks, into a transformers model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glassloop.console import library_output_to
from glassloop.errors import UserError
from glassloop.terminal import printable
from glassloop.trainer.checkpoints import export


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="such as RUN_DIR/checkpoints/step_000010")
    parser.add_argument("out_dir", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def run(args: Namespace) -> None:
    try:
        with library_output_to(None):
            export(args.checkpoint, args.out_dir, args.dtype, args.trust_remote_code)
    except OSError as error:
        raise UserError(f"Cannot export {args.checkpoint} to {args.out_dir}: {error}") from None
    print(printable(f"The model is in {args.out_dir}."))
