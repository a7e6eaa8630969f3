"""`surfrl train`."""

import argparse

from surfrl.cli.launch import launch
from surfrl.config.loading import load_config


def run(arguments: argparse.Namespace) -> int:
    launch(load_config(arguments.source, arguments.overrides), evaluate=False)
    return 0
