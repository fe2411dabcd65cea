"""Runs in vLLM's interpreter. It passes each command line on standard input through vLLM's parser.

The last line of its output is JSON: for each command line, what was parsed or why it was refused.
"""

import json
import sys

from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser


class Parser(FlexibleArgumentParser):
    def error(self, message):
        raise ValueError(message)


def parse(parser, argv):
    try:
        args = parser.parse_args(argv)
        validate_parsed_serve_args(args)
    except (TypeError, ValueError) as error:
        return {"refused": str(error)}
    return vars(args)


parser = Parser()
make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
print(json.dumps([parse(parser, argv) for argv in json.load(sys.stdin)], default=str))
