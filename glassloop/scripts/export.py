"""Turn a checkpoint, from any ZeRO stage and number of ranks, into a transformers model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glassloop.console import library_output_to
from glassloop.errors import UserError
from glassloop.text import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="such as RUN_DIR/checkpoints/step_000010")
    parser.add_argument("out_dir", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    parser.add_argument("--adapter", action="store_true", help="LoRA's adapter alone, not merged")
    parser.add_argument("--base", metavar="MODEL", help="LoRA's base model, if it has moved")


def run(args: Namespace) -> None:
    try:
        with library_output_to(None):
            from glassloop.trainer.checkpoint.export import export, export_adapter

            if args.adapter:
                export_adapter(args.checkpoint, args.out_dir)
            else:
                export(args.checkpoint, args.out_dir, args.dtype, args.trust_remote_code, args.base)
    except OSError as error:
        raise UserError(f"Cannot export {args.checkpoint} to {args.out_dir}: {error}") from None
    print(printable(f"The {'adapter' if args.adapter else 'model'} is in {args.out_dir}."))
