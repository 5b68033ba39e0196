"""vLLM's server, with one more route for scores. `lease.py` adds those of a rollout server."""

from typing import Any

import uvloop
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
from vllm.logger import configure_logging_from_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from glassloop.rollout.engines import text_model
from glassloop.rollout.engines.scores import SCORES_PATH
from glassloop.rollout.engines.vllm_cpu import refuse_recurrent_layers
from glassloop.rollout.serving.scoring import score_route
from glassloop.rollout.tokenizer import open_tokenizer


def serve(arguments: list[str]) -> None:
    """`vllm serve` fails with the CPU build, so this does what its `main` does."""
    cli_env_setup()
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments)
    configure_logging_from_args(args)
    validate_parsed_serve_args(args)
    if args.weight_transfer_config and args.weight_transfer_config.backend == "gloo":
        model_config = open_tokenizer(args.model, args.trust_remote_code, "MODEL")[0]
        refuse_recurrent_layers(model_config)
        if text_model.runs_as_text_model(model_config):
            args.hf_overrides, args.load_format = text_model.text_config, text_model.LOAD_FORMAT

    def build_app(*given: Any, build: Any = entry.build_app) -> Any:
        app = build(*given)
        app.add_api_route(SCORES_PATH, score_route, methods=["POST"])
        return app

    entry.build_app = build_app  # vLLM takes further routes only from installed plugins.
    uvloop.run(entry.run_server(args))
