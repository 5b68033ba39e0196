"""List the shipped recipes, or print one to start your own from."""

from argparse import ArgumentParser, Namespace

from glassloop.configs.loader import RECIPES, describe
from glassloop.errors import UserError, did_you_mean


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="print this recipe's file")


def run(args: Namespace) -> None:
    if args.name is None:
        for name in RECIPES:
            about, hardware = describe(name)
            print(f"{name:18}{about}\n{'':18}{hardware}")
    elif args.name in RECIPES:
        print(RECIPES[args.name].read_text("utf-8"), end="")
    else:
        hint = did_you_mean(args.name, RECIPES)
        raise UserError(f"There is no recipe {args.name!r}.{hint} `glassloop recipes` lists them.")
