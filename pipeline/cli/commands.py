"""The table of commands: each one's handler and the text of its help."""

from typing import NamedTuple


class Example(NamedTuple):
    """A command line in the help. tests/cli/test_help.py runs or plans each one."""

    purpose: str
    command: str


class Subcommand(NamedTuple):
    """One subcommand of `pipeline`."""

    handler: str  # "module:function" in this package. It is imported only to be run, so that help comes quickly
    arguments: str  # what follows the command's name in its usage line
    summary: str  # the command's line in `pipeline --help`
    description: str
    examples: tuple[Example, ...]
    flags: tuple[str, ...] = ("--json",)  # flags for its help, besides those whose `only_with` names the command
    reads_settings: bool = True  # if False, an override draws a warning that it has no effect


_PRESET_FLAGS = ("--json", "--config-dir")
_SETTINGS_FLAGS = (
    "--json",
    "--cfg",
    "--package",
    "--resolve",
    "--info",
    "--config-dir",
    "--config-path",
    "--config-name",
)

_PIPELINE_COMMANDS = {
    "plan": Subcommand(
        "stages:plan_command",
        "[OVERRIDE...]",
        "say whether a model fits and how fast it should be, without fetching weights",
        "Resolves and checks every setting, then shows whether the model fits, its forecast speed, and which stages "
        "are cached. It fetches no weights and builds nothing. With hardware=NAME it plans for a GPU that this "
        "machine does not have.",
        (
            Example("Check a model on two H100s", "pipeline plan model=llama7b parallel=tp2 hardware=h100"),
            Example(
                "Find the fewest GPUs for 20 requests a second",
                "pipeline plan model=llama3_8b hardware=h100 parallel=auto evaluate.arrival_rate=20",
            ),
            Example("Compare forecasts", "pipeline plan -m model=llama3_8b hardware=l40s,h100 dtype=bf16,int8"),
        ),
        _SETTINGS_FLAGS,
    ),
    "convert": Subcommand(
        "stages:stage_command",
        "[OVERRIDE...]",
        "fetch the weights, and cut them into a checkpoint with a file for each rank",
        "Fetches the model's weights and writes a checkpoint with a file for each rank. The checkpoint is cached, "
        "and later commands reuse it.",
        (
            Example("Convert the default model for two ranks", "pipeline convert parallel=tp2"),
            Example("Convert a model that is on disk", "pipeline convert model=./my-model"),
        ),
        _SETTINGS_FLAGS,
    ),
    "build": Subcommand(
        "stages:stage_command",
        "[OVERRIDE...]",
        "convert, then build an engine",
        "Converts the model unless that is cached, then builds an engine for the chosen backend and dtype. The "
        "engine is cached, and later commands reuse it. Only onnxruntime, tensorrt and trtllm build limits into it.",
        (
            Example("Build with 8-bit weights", "pipeline build dtype=int8"),
            Example("Build limits into an engine", "pipeline build backend=onnxruntime limits.max_seq_len=512"),
        ),
        _SETTINGS_FLAGS,
    ),
    "run": Subcommand(
        "stages:stage_command",
        "[OVERRIDE...]",
        "build, then answer prompts",
        "Builds what is not cached, starts the ranks and answers the prompts. The answers go to generations.jsonl "
        "in the run's folder, which outputs/latest points to.",
        (
            Example("Answer one prompt", "pipeline run 'prompts.text=Why is the sky blue?'"),
            Example("Answer a file of prompts on two ranks", "pipeline run prompts.file=questions.txt parallel=tp2"),
            Example("Sample with a seed", "pipeline run generation.temperature=0.7 generation.seed=1"),
        ),
        _SETTINGS_FLAGS,
    ),
    "evaluate": Subcommand(
        "stages:stage_command",
        "[OVERRIDE...]",
        "run, then check accuracy and speed (the default command)",
        "Runs all four stages: convert, build, run and evaluate. By default it checks the engine's agreement with "
        "transformers, scores the answers if the prompt file has an `expected` column, and measures speed. It exits "
        "with 3 if a threshold is missed. `pipeline` with no command does the same.",
        (
            Example("Check what 8-bit weights cost in accuracy", "pipeline evaluate dtype=int8"),
            Example("Measure speed under load", "pipeline evaluate evaluate=speed evaluate.concurrency=4"),
            Example(
                "Pick the fastest dtype that is accurate enough",
                "pipeline evaluate -m dtype=float32,int8,int4 select.min.top1_agreement=0.9",
            ),
        ),
        _SETTINGS_FLAGS,
    ),
}

_DEPLOYMENT_COMMANDS = {
    "serve": Subcommand(
        "serving:serve_command",
        "[RUN|SWEEP] [OVERRIDE...]",
        "serve an engine through an OpenAI-style API (ours or vLLM's), or Triton",
        "Serves the engine of a run, of a sweep's best point, or of the settings alone. It refuses a run that did "
        "not pass its checks. It listens on 127.0.0.1:8000; an address other than loopback needs a key in "
        "PIPELINE_API_KEY.",
        (
            Example("Serve exactly what the last run evaluated", "pipeline serve outputs/latest"),
            Example("Serve from settings, on another port", "pipeline serve dtype=int8 serve.port=9000"),
        ),
        _PRESET_FLAGS,
    ),
    "export": Subcommand(
        "serving:export_command",
        "[RUN|SWEEP] [OVERRIDE...]",
        "write a folder that serves an engine elsewhere",
        "Writes a folder with the engine, a launch script, a Dockerfile and kubernetes.yaml. It takes the engine of "
        "a run, of a sweep's best point, or of the settings alone, and refuses a run that did not pass its checks.",
        (
            Example("Export the last run", "pipeline export outputs/latest serve.export_dir=deployment"),
            Example("Export for Triton", "pipeline export outputs/latest serve=triton"),
        ),
        _PRESET_FLAGS,
    ),
    "verify": Subcommand(
        "verifying:verify_command",
        "RUN|SWEEP URL [OVERRIDE...]",
        "check that an endpoint answers as a run did",
        "Sends a run's prompts to an OpenAI-style endpoint, such as `pipeline serve` or vLLM, and compares the "
        "answers and any scores with the run's. If they differ, it names the likely cause and exits with 3. It reads "
        "the endpoint's key from PIPELINE_API_KEY.",
        (
            Example("Check a deployment", "pipeline verify outputs/latest http://127.0.0.1:8000/v1"),
            Example("Time it too", "pipeline verify outputs/latest http://127.0.0.1:8000/v1 evaluate.concurrency=2"),
        ),
        _PRESET_FLAGS,
    ),
}

_RECORD_COMMANDS = {
    "runs": Subcommand(
        "runs:runs_command",
        "[name=PATTERN] [tags.KEY=VALUE...] [output_dir=DIR]",
        "list the runs, newest first",
        "Lists the runs in output_dir, newest first, with their status and main metrics. A run gets its name and "
        "tags from name=... and tags.KEY=... when it is started.",
        (
            Example("List every run", "pipeline runs"),
            Example("Filter by name and tag", "pipeline runs 'name=nightly*' tags.team=search"),
        ),
        _PRESET_FLAGS,
    ),
    "report": Subcommand(
        "records:report_command",
        "DIR... [select.KEY=VALUE...]",
        "compare runs and sweeps",
        "Compares runs and sweeps, names the best, and writes report.html, summary.md and summary.csv to a new "
        "folder in outputs/reports. It exits with 3 if no run qualifies.",
        (
            Example("Compare every run", "pipeline report outputs/runs/*"),
            Example("Choose again, by size", "pipeline report outputs/latest select.objective=engine_size_mib"),
        ),
        _PRESET_FLAGS,
    ),
    "replay": Subcommand(
        "records:replay_command",
        "RUN [OVERRIDE...]",
        "repeat a run from its record",
        "Repeats a run in a new folder, with its recorded settings and prompts. It then says whether the tokens are "
        "the same, and what has changed since. It exits with 3 if the model's files have changed.",
        (
            Example("Repeat the last run", "pipeline replay outputs/latest"),
            Example("See whether another dtype changes its answers", "pipeline replay outputs/latest dtype=int8"),
        ),
        _PRESET_FLAGS,
    ),
    "resume": Subcommand(
        "records:resume_command",
        "RUN|SWEEP [OVERRIDE...]",
        "continue a run or sweep that was interrupted",
        "Continues a run or a sweep in its own folder, and keeps the answers and points that had finished. An "
        "override may change where it runs, such as launch.* or cache_dir, but not what it computes.",
        (
            Example("Continue the last run or sweep", "pipeline resume outputs/latest"),
            Example("Continue with one thread for each rank", "pipeline resume outputs/latest launch.threads=1"),
        ),
        _PRESET_FLAGS,
    ),
}

_TOOL_COMMANDS = {
    "import": Subcommand(
        "importing:misplaced_import_command",  # a well-placed `import` is run before any flag is parsed
        "SCRIPT...|COMMAND",
        "turn vllm, trtllm-build or run.py commands into a recipe",
        "Reads shell scripts, Compose files, Kubernetes manifests or one command, and runs none of them. It prints a "
        "recipe on standard output, and on standard error where the commands disagree and what was left out. With "
        "no argument it reads standard input.",
        (
            Example("Import a script", "pipeline import build.sh > mine.yaml"),
            Example("Import one command", "pipeline import vllm serve Qwen/Qwen3-8B -tp 2"),
        ),
        flags=(),
    ),
    "inspect": Subcommand(
        "inspecting:inspect_command",
        "DIR",
        "show what an engine or checkpoint was made from",
        "Shows the model, layout, dtype and limits of an engine or checkpoint, and checks its files against its "
        "manifest. It also reads a folder that TensorRT-LLM's own tools wrote, or that folder's config.json alone.",
        (
            Example("Inspect an exported engine", "pipeline inspect deployment/engine"),
            Example("Print its manifest", "pipeline inspect deployment/engine --json"),
        ),
        reads_settings=False,
    ),
    "cache": Subcommand(
        "cache:cache_command",
        "list|prune [cache_dir=DIR] [output_dir=DIR]",
        "list or prune the cached checkpoints and engines",
        "Lists the cache, or prunes it by age or size. Pruning keeps what a live run or server is using, and any "
        "engine that is the only copy of a recorded run's model.",
        (
            Example("List the cache", "pipeline cache list"),
            Example("See what has gone unused for 30 days", "pipeline cache prune --older-than 30d --dry-run"),
            Example("Shrink the cache to 20 GiB", "pipeline cache prune --max-size 20GiB"),
        ),
        _PRESET_FLAGS,
    ),
    "doctor": Subcommand(
        "doctor:doctor_command",
        "",
        "show this machine's GPUs, MPI and libraries, and what each backend lacks",
        "Shows this machine's GPUs, MPI and libraries, and what each backend lacks. It reads no settings. Where a "
        "backend can use only some of the GPUs, it says which.",
        (
            Example("See which backends are ready", "pipeline doctor"),
            Example("Check each backend's answers against the default CPU backend", "pipeline doctor --deep"),
        ),
        reads_settings=False,
    ),
    "install-triton": Subcommand(
        "serving:install_triton_command",
        "",
        "install a private Triton server for the CPU",
        "Installs NVIDIA's Triton Inference Server for the CPU with pip, in an environment of its own under "
        "~/.cache/llm-engine-pipeline. serve=triton uses it when no tritonserver is on PATH.",
        (
            Example("Install it, once", "pipeline install-triton"),
            Example("Then serve through it", "pipeline serve serve=triton"),
        ),
        flags=(),
        reads_settings=False,
    ),
    "completion": Subcommand(
        "completion:completion_command",
        "bash|zsh",
        "print the script for tab completion",
        "Prints a script that completes commands, flags, keys and presets in your shell.",
        (
            Example("Turn it on in bash", "pipeline completion bash >> ~/.bashrc"),
            Example("Turn it on in zsh", "pipeline completion zsh >> ~/.zshrc"),
        ),
        flags=(),
        reads_settings=False,
    ),
}

COMMAND_GROUPS = {
    "Build and test a model": _PIPELINE_COMMANDS,
    "Deploy it": _DEPLOYMENT_COMMANDS,
    "Work with records": _RECORD_COMMANDS,
    "Tools": _TOOL_COMMANDS,
}
COMMANDS = _PIPELINE_COMMANDS | _DEPLOYMENT_COMMANDS | _RECORD_COMMANDS | _TOOL_COMMANDS
