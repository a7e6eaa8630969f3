"""`surfrl train`."""

import argparse

from surfrl.cli.launch import launch
from surfrl.cli.report import print_result
from surfrl.config.loading import load_config


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.source, arguments.overrides)
    print_result(launch(config, evaluate=False), str(config.run.dir))
    return 0
