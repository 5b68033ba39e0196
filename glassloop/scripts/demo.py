"""Train for a few minutes on 2 CPU cores, and print what to look at. With no name, list them."""

from argparse import ArgumentParser, Namespace

from glassloop.errors import UserError, did_you_mean
from glassloop.scripts.demos.catalogue import DEMOS
from glassloop.text import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help=", ".join(DEMOS))
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for glassloop train")


def run(args: Namespace) -> None:
    if args.name is None:
        print("\n".join(f"{name:14}{demo.about}" for name, demo in DEMOS.items()))
        return
    if args.name not in DEMOS:
        raise UserError(
            f"There is no demo {args.name!r}.{did_you_mean(args.name, DEMOS)} "
            f"Name one of: {', '.join(DEMOS)}."
        )
    from glassloop.configs.loader import load_config
    from glassloop.metrics.report.page import write_report
    from glassloop.trainer.launch import train

    demo = DEMOS[args.name]
    settings = [f"run.name=demo-{args.name}", *demo.settings, *args.settings]
    folders = [train(load_config(demo.recipe, settings))]
    for name, changes in demo.beside.items():
        config = load_config(demo.recipe, [*settings, *changes, f"run.name={name}"])
        config.run.dir = str(folders[0] / name)
        folders.append(train(config))
    report = write_report(folders)
    print(printable(f"\n{demo.view(*folders)}\n\nWhat to look at: {demo.look}\nOpen {report}"))
