"""A model is read once for a whole sweep. Its tokenizer alone takes longer than the rest of a plan."""

import msgspec

from pipeline.config import Config
from pipeline.config.schema import ModelSettings
from pipeline.errors import Refused
from pipeline.models.resolve import Model, resolve_model
from pipeline.spec.plan import Findings


def resolve_once(config: Config, settings: ModelSettings, findings: Findings, *, converted: bool = True) -> Model:
    """As `resolve_model`, with the same findings each time."""

    def resolve() -> tuple[Model | Refused, Findings]:
        found = Findings()
        try:
            return resolve_model(settings, found, converted=converted), found
        except Refused as refusal:
            return refusal, found

    model, found = config.cached((msgspec.json.encode(settings), converted), resolve)
    findings.add(*found.refusal().details)
    findings.notes += found.notes
    findings.obstacles += found.obstacles
    if isinstance(model, Refused):
        raise model
    return model
