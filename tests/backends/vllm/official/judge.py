"""Writes what vLLM makes of some command lines and request bodies.

Usage, with the official package's interpreter: judge.py QUESTIONS.json ANSWERS.json
"""

import json
import os
import runpy
import sys
from pathlib import Path

from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.utils.argparse_utils import FlexibleArgumentParser


class StrictParser(FlexibleArgumentParser):
    def error(self, message):
        raise ValueError(message)


def parse(parser, words, folder):
    """Returns the values that differ from vLLM's defaults, or the error."""
    os.chdir(folder)
    try:
        arguments = parser.parse_args(words)
        validate_parsed_serve_args(arguments)
    except Exception as error:
        return {"error": str(error)}
    defaults = vars(parser.parse_args(["serve", "model"]))
    return {name: value for name, value in vars(arguments).items() if value != defaults.get(name)}


def unknown_fields(body):
    """Returns the fields that vLLM would ignore, or the error."""
    try:
        return sorted(CompletionRequest(**body).model_extra)
    except Exception as error:
        return [str(error)]


def main():
    questions = json.loads(Path(sys.argv[1]).read_text())
    parser = StrictParser(allow_abbrev=False)
    serve = make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve", allow_abbrev=False))
    answers = {
        "commands": {name: parse(parser, *command) for name, command in questions["commands"].items()},
        "bodies": [unknown_fields(body) for body in questions["bodies"]],
        "spellings": {word: action.option_strings[0] for word, action in serve._option_string_actions.items()},
        "release": runpy.run_path(questions["probe"])["describe_installation"](),
    }
    Path(sys.argv[2]).write_text(json.dumps(answers, default=str))


main()
