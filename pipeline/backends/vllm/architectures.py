"""Whether a vLLM has a model's architecture, and whether it needs the model's own code."""

from typing import Any

from pipeline.backends.published import has_folder
from pipeline.backends.rules import add_release_problem
from pipeline.backends.vllm.installation import Installation, find_installation, stored_release
from pipeline.backends.vllm.options import LIBRARY, VllmOptions, stated_flags
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Fix, Problem, Refused
from pipeline.models.families import FAMILIES
from pipeline.models.folder import Folder
from pipeline.models.opening import open_base_folder
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Findings

# vLLM serves these for embeddings or scores, and then has no route that generates.
_POOLING_SUFFIXES = ("Classification", "Model", "ForMaskedLM", "ForRetrieval", "ForRanking", "ForRewardModeling")
_GENERATING_SUFFIXES = ("ChatModel", "LMHeadModel")


def known_release(settings: Settings) -> Installation:
    """Returns the installed vLLM if it has listed its architectures, or else the stored release."""
    installation = find_installation(settings.backend.command)
    return installation if installation and installation.architectures else stored_release()


def add_problem_of(release: Installation, config: Config, findings: Findings, problem: Problem) -> None:
    """Adds a problem with what the release lacks, which may only be a warning if that is the stored release."""
    add_release_problem(config, findings, problem, is_stored=release is stored_release())


def architecture_names(family: str, outlined: str | None) -> tuple[str, ...]:
    """Returns the names that the model may have in `architectures` of its config.json."""
    return (outlined,) if outlined else tuple(FAMILIES[family].ARCHITECTURES)


def generates_with(release: Installation, family: str, outlined: str | None) -> bool:
    """Returns whether the release has the model's architecture, and generates text with it."""
    has_architecture = not release.architectures.isdisjoint(architecture_names(family, outlined))
    return has_architecture and not _is_for_pooling(outlined)


def _is_for_pooling(outlined: str | None) -> bool:
    name = outlined or ""
    return name.endswith(_POOLING_SUFFIXES) and not name.endswith(_GENERATING_SUFFIXES)


def check_architecture(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds a finding if vLLM lacks the model's architecture. Raises Refused if the model does not generate text."""
    family = engine.model.family
    outlined = VllmOptions.of(engine).outlined
    if _is_for_pooling(outlined):
        cause = f"is a {outlined}, which does not generate text"
        raise Refused(config.problem("model.source", cause, advice="Give a text generation model"))

    release = known_release(config.settings)
    may_use_transformers = stated_flags(config.settings.backend.options).get("model-impl", "vllm") != "vllm"
    if may_use_transformers or generates_with(release, family, outlined):
        return
    name = architecture_names(family, outlined)[0]
    fixes: list[Fix] = [] if outlined else [{"backend": "auto"}]
    cause = f"has the architecture {name}, which {LIBRARY} {release.version} lacks"
    advice = "Name a release that has it with backend.command"
    add_problem_of(release, config, findings, config.problem("model.source", cause, *fixes, advice=advice))


def check_published_files(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds findings if config.json names no architecture, or if vLLM needs code of the model's that is not trusted."""
    settings = config.settings
    if settings.engine or not has_folder(engine, settings):
        return
    folder = open_base_folder(settings.model)
    published = folder.json("config.json")
    if not published.get("architectures"):
        names = architecture_names(engine.model.family, VllmOptions.of(engine).outlined)
        advice = f'Add "architectures": ["{names[0]}"]' if names[0] != engine.model.family else "Add that field"
        cause = "has no architectures in its config.json, by which vLLM picks the model"
        findings.add_obstacles("run", config.problem("model.source", cause, advice=advice))
    if settings.model.trust_remote_code:
        return

    release = known_release(settings)
    file = _file_that_needs_code(release, folder, published, own_tokenizer=not settings.model.tokenizer)
    if not file:
        return
    key = "model.trust_remote_code"
    cause = f"keeps the model from loading: {LIBRARY} {release.version} reads {file} only with the model's code"
    add_problem_of(release, config, findings, config.problem(key, cause, {key: True}, advice="Give another model"))


def _file_that_needs_code(
    release: Installation, folder: Folder, published: dict[str, Any], *, own_tokenizer: bool
) -> str | None:
    """Returns the config file that the release cannot read without the model's own code, or None."""
    is_unknown_type = release.model_types and published.get("model_type") not in release.model_types
    if is_unknown_type and "AutoConfig" in (published.get("auto_map") or ()):
        return "config.json"
    if own_tokenizer and "tokenizer.json" not in folder.files and folder.json("tokenizer_config.json").get("auto_map"):
        return "tokenizer_config.json"
    return None
